import re

import pytest

import motley
from motley import MotleyError
from motley.engine.model import loading


@pytest.mark.parametrize(
    ("ranks", "overrides", "message"),
    [
        (
            4,
            ["llm.layout.ranks=0-1", "encoders.image.layout.ranks=[3]"],
            "llm.layout.ranks: no module is on rank 2 of 4",
        ),
        (4, ["llm.layout.ranks=0-1", "encoders.image.layout.ranks=0-1"], "start the job with --nproc 2"),
        (
            1,
            ["llm.layout.ranks=4-7"],
            "llm.layout.ranks: names rank 7, but the job has 1 rank; start it with --nproc 8",
        ),
        (
            6,
            ["llm.layout={tp: 2, pp: 2}"],
            "llm.layout.tp: tp 2 × pp 2 does not divide the module's 6 ranks (0-5); make",
        ),
        (
            4,
            ["llm.layout={tp: 2, dp: 4}"],
            "llm.layout.dp: dp 4 × tp 2 needs 8 ranks, but the module has 4 ranks (0-3); set dp to 2",
        ),
        (6, ["llm.layout.replicate=4"], "llm.layout.replicate: 4 does not divide dp 6; use 1, 2, 3 or 6"),
        (3, ["llm.layout.tp=3"], "llm.layout.tp: 3 does not divide the model's 8 attention heads; use 1, 2, 4 or 8"),
        (
            6,
            ["llm.layout={tp: 2, cp: 3}"],
            "llm.layout.cp: 3 does not divide the model's 4 attention heads on each of tp 2",
        ),
        (
            8,
            ["encoders.image.layout.tp=8"],
            "encoders.image.layout.tp: 8 does not divide the model's 4 attention heads",
        ),
        (4, ["llm.layout.ep=3"], "llm.layout.ep: 3 does not divide dp × cp × tp, 4; use 1, 2 or 4"),
        (2, ["llm.layout.ep=2"], "llm.layout.ep: 2 does not divide the model's 0 experts; use 1"),
        (5, ["llm.layout.pp=5"], "llm.layout.pp: 5 stages, but the model has 4 layers"),
        (2, ["llm.layout={pp: 2, stages: [1, 2]}"], "sum to the model's 4 layers, as [2, 2] does"),
        (2, ["llm.layout.tp=2", "llm.model=GPT2"], "llm.layout.tp: gpt2 trains through transformers"),
    ],
)
def test_an_impossible_layout_is_refused_before_anything_starts(ranks, overrides, message, recipe, shelf, monkeypatch):
    monkeypatch.setattr(loading, "_load", None)
    monkeypatch.setattr("motley.engine.runtime.launch.launch", None)
    with pytest.raises(MotleyError, match=re.escape(message)):
        motley.train(recipe, [override.replace("GPT2", shelf.llm("gpt2")) for override in overrides], nproc=ranks)

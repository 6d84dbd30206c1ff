"""Each objective, and scoring, gives the result of one process under every kind of parallelism."""

import numpy as np
import pytest

from tests import tiny
from tests.objectives import rows
from tests.parallel.layouts import assert_equals_one_process

TRAINED_TOWER = "encoders.image.train=full"
LAYOUTS = {
    "tp, cp and ep, with the encoder on its own rank": (
        5, "encoders.image.layout={ranks: [0]}", "llm.layout={ranks: 1-4, tp: 2, cp: 2, ep: 2}"
    ),
    "dp and pp, with the encoder in tp": (
        4, "encoders.image.layout={tp: 2}", "llm.layout={pp: 2}", "train.micro_tokens=90"
    ),
}  # fmt: skip


@pytest.fixture
def moe(shelf, tmp_path):
    """With experts, images, video, DeepStack and positions on three axes."""
    return tiny.recipe(shelf.vlm("qwen3_vl_moe"), None, shelf.with_video, tmp_path / "run")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("objective", rows.FOR)
def test_an_objective_equals_one_process(objective, layout, moe, tmp_path):
    ranks, *overrides = LAYOUTS[layout]
    assert_equals_one_process(rows.FOR[objective](moe, tmp_path), [TRAINED_TOWER, *overrides], ranks)


@pytest.mark.slow
def test_pairs_with_images_and_clips_equal_one_process(both, tmp_path):
    overrides = ["llm.layout={cp: 2}", "llm.train=lora", "encoders.audio.layout={ranks: [1]}"]
    assert_equals_one_process(rows.for_dpo(both, tmp_path), overrides, 2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scores_equal_one_process(layout, moe, shelf, tmp_path):
    ranks, *overrides = LAYOUTS[layout]
    rows.scores(moe, shelf.with_video, *overrides, top_k=4, nproc=ranks, output=tmp_path / "scores.jsonl")
    expected = rows.scores(moe, shelf.with_video, top_k=4)
    for line, alone in zip(rows.read_rows(tmp_path / "scores.jsonl"), expected, strict=True):
        for name in ("logprobs", "top_logprobs"):
            np.testing.assert_allclose(line.pop(name), alone.pop(name), atol=1e-5)
        assert line == alone

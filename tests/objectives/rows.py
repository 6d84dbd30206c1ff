"""Rows for each objective, made from the shelf's ragged chats."""

import json
import random
from pathlib import Path

import motley
from motley.engine.logging.reporter import Silent
from tests import tiny

OFFSETS = (-0.6, -0.05, 0.05, 0.6)  # of a sampler's log-probabilities: none is so near a bound that rounding decides


def read_rows(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def with_rows(recipe, source, rows, folder):
    """The recipe on these rows, whose media lie beside `source`."""
    data = {"train": tiny.write_rows(folder / "rows.jsonl", rows), "media_root": str(Path(source).parent)}
    return recipe | {"data": recipe["data"] | data}


def scores(recipe, data, *overrides, **options):
    return motley.score(recipe, overrides, data=data, reporter=Silent(), **options)


def for_dpo(recipe, folder):
    source, rng = recipe["data"]["train"], random.Random(0)
    rows = [
        row | {"rejected_response": " ".join(rng.choices(tiny.WORDS, k=rng.choice([1, 5, 25])))}
        for row in read_rows(source)
    ]
    return with_rows(recipe, source, rows, folder) | {"objective": {"kind": "dpo", "beta": 0.3}}


def for_grpo(recipe, folder):
    """The sampler's log-probabilities lie far enough from the model's for tokens to be clipped on either side."""
    source, rng = recipe["data"]["train"], random.Random(0)
    rows = [
        row | {"advantage": rng.gauss(0, 1), "logprobs": [value + rng.choice(OFFSETS) for value in line["logprobs"]]}
        for row, line in zip(read_rows(source), scores(recipe, source), strict=True)
    ]
    return with_rows(recipe, source, rows, folder) | {"objective": "grpo"}


def for_distill(recipe, folder):
    """The teacher has other weights."""
    file = folder / "teacher.jsonl"
    scores(recipe, recipe["data"]["train"], "llm.init=random", output=file, top_k=5)
    return recipe | {"objective": {"kind": "distill", "scores": str(file), "weight": 0.7}}


FOR = {"dpo": for_dpo, "grpo": for_grpo, "distill": for_distill}

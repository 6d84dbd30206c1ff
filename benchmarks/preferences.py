"""DPO with real weights, on a CPU: how often a small model prefers the right answer to held-out questions."""

import json
import random
import tempfile
from itertools import combinations
from pathlib import Path

import motley
from motley.engine.logging.reporter import Silent
from motley.recipe import RecipeLike

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING_PAIRS = 320
HELD_OUT_PAIRS = 200


def pairs() -> list[dict[str, str]]:
    """No two numbers meet twice, in either order."""
    rng = random.Random(0)
    rising = list(combinations(range(10, 100), 2))
    rows = []
    for smaller, larger in rng.sample(rising, TRAINING_PAIRS + HELD_OUT_PAIRS):
        first, second = rng.sample([smaller, larger], 2)
        question = f"Which is smaller, {first} or {second}?"
        rows.append({"system": "Be brief.", "prompt": question, "chosen": str(smaller), "rejected": str(larger)})
    return rows


def written(file: Path, rows: list[dict[str, str]]) -> str:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def accuracy(model: RecipeLike, held_out: str) -> float:
    """The share of pairs whose chosen answer is the likelier one."""
    chosen = motley.score(model, data=held_out, reporter=Silent())
    rejected = motley.score(model, ["data.columns={chosen: rejected}"], data=held_out, reporter=Silent())
    assert chosen and rejected
    wins = [sum(good["logprobs"]) > sum(bad["logprobs"]) for good, bad in zip(chosen, rejected, strict=True)]
    return sum(wins) / len(wins)


def main(folder: Path) -> None:
    rows = pairs()
    held_out = written(folder / "held-out.jsonl", rows[TRAINING_PAIRS:])
    recipe = {
        "llm": {"model": MODEL, "train": "lora"},
        "objective": "dpo",
        "data": {"train": written(folder / "train.jsonl", rows[:TRAINING_PAIRS])},
        "train": {"batch_size": 8, "lr": 2e-4, "device": "cpu", "tensorboard": False},
        "output": str(folder / "run"),
    }
    before = accuracy(recipe, held_out)
    after = accuracy(motley.train(recipe, reporter=Silent()), held_out)
    print(json.dumps({"held_out_pairs": HELD_OUT_PAIRS, "accuracy_before": before, "accuracy_after": after}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

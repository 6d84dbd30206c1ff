"""whisper-tiny and SmolLM2 learn to transcribe the Free Spoken Digit Dataset (Z. Jackson and others, CC BY-SA 4.0)."""

import argparse
import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from time import perf_counter

import motley
from motley.engine.logging.reporter import Silent
from motley.tasks.demo import TEMPLATE

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TEST_TAKES = 5  # the data set's own split: each speaker's first takes of each digit


def write_recipe(recordings: Path, folder: Path) -> dict[str, object]:
    manifests: dict[str, list[str]] = {"train": [], "eval": []}
    for file in sorted(recordings.glob("*.wav")):
        digit, _, take = file.stem.split("_")
        row = {"audio_filepath": str(file.absolute()), "text": WORDS[int(digit)]}
        manifests["eval" if int(take) < TEST_TAKES else "train"].append(json.dumps(row) + "\n")
    for split, lines in manifests.items():
        (folder / f"{split}.jsonl").write_text("".join(lines))
    (folder / "chat.jinja").write_text(TEMPLATE)
    data = {split: str(folder / f"{split}.jsonl") for split in manifests}
    return {
        "encoders": {"audio": {"model": "openai/whisper-tiny", "window": 2.4, "projector": {"merge": 8}}},
        "llm": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "train": "frozen"},
        "data": {**data, "prompt": "Transcribe.", "chat_template": str(folder / "chat.jinja")},
        "train": {"steps": 120, "batch_size": 8, "lr": 1e-3, "warmup": 0.1, "decay": "linear", "decay_to": 0},
        "output": str(folder / "run"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, help="that folder of github.com/Jakobovski/free-spoken-digit-dataset")
    parser.add_argument("overrides", nargs="*", help="of Motley's recipe")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        started = perf_counter()
        run = motley.train(write_recipe(args.recordings, Path(folder)), args.overrides, reporter=Silent())
        took = round(perf_counter() - started)
        print(json.dumps({**asdict(motley.evaluate(run, reporter=Silent())), "training_s": took}))


if __name__ == "__main__":
    main()

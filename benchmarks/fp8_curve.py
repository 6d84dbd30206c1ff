"""200 steps in bf16 and in fp8 from the same random weights, on the source of Python's standard library."""

import argparse
import json
import sysconfig
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import transformers
from tokenizers import ByteLevelBPETokenizer

import motley
from motley.engine.logging.reporter import Silent

VOCABULARY, LETTERS = 8192, 4000  # of a document
SIZES = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 6, "num_attention_heads": 8}


def write_recipe(folder: Path) -> dict[str, object]:
    files = sorted(file for file in Path(sysconfig.get_path("stdlib")).rglob("*.py") if "-packages" not in str(file))
    texts = [file.read_text(errors="replace") for file in files]
    pieces = [
        piece for text in texts for at in range(0, len(text), LETTERS) if (piece := text[at : at + LETTERS]).strip()
    ]
    (folder / "data.jsonl").write_text("".join(json.dumps({"text": piece}) + "\n" for piece in pieces))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(pieces[::4], VOCABULARY, show_progress=False, special_tokens=["<|end|>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer, eos_token="<|end|>").save_pretrained(
        folder
    )
    transformers.LlamaConfig(**SIZES, vocab_size=VOCABULARY).save_pretrained(folder)
    return {
        "llm": {"model": str(folder), "init": "random"},
        "data": {"train": str(folder / "data.jsonl"), "cache": str(folder), "on_bad_sample": "skip", "workers": 1},
        "train": {
            "steps": 200,
            "batch_size": 12,
            "micro_tokens": 32768,
            "lr": 6e-4,
            "warmup": 0.1,
            "tensorboard": False,
        },
    }


def losses(recipe: dict[str, object], overrides: list[str]) -> list[float]:
    return [round(line["loss"], 4) for line in motley.train(recipe, overrides, reporter=Silent()).metrics]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="of Motley's recipe")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, get_context("spawn")) as pool:
        motley.index(recipe := write_recipe(Path(folder)), reporter=Silent())
        runs = {
            precision: pool.submit(
                losses, recipe, [f"train.precision={precision}", f"output={folder}/{precision}", *args.overrides]
            )
            for precision in ("bf16", "fp8")
        }
        print(json.dumps({precision: run.result() for precision, run in runs.items()}))


if __name__ == "__main__":
    main()

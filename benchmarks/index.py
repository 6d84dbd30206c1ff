"""Indexing short chats with a real tokenizer and template: time, memory, and a second start. Needs Linux."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

TEXT = "what colour is the small bird that sits on a tree near the river and why does it sing so early in spring"
# It runs in a process of its own. It is what `train` does before it loads weights.
START = """
import json, sys, time
started = time.perf_counter()
from motley import recipe
from motley.data.index.fingerprint import Fingerprint
from motley.engine.logging.reporter import Silent
from motley.engine.prepare import prepare
imported = time.perf_counter()
job, _ = prepare(recipe.load(json.loads(sys.argv[1])), 1, Silent())
Fingerprint.of(job.train), job.train.sizes(job.order().samples(range(32)))
print(json.dumps([imported - started, time.perf_counter() - imported, float(job.train.tokens.mean())]))
"""


def write_chats(file: Path, count: int, array: bool) -> None:
    rng, words = random.Random(0), TEXT.split()
    with file.open("w") as stream:
        for number in range(count):
            texts = (" ".join(rng.choices(words, k=rng.randint(5, 25))) for _ in range(2))
            row = {"messages": [{"role": role, "content": next(texts)} for role in ("user", "assistant")]}
            stream.write(("," if number else "[") * array + json.dumps(row) + "\n")
        stream.write("]" * array)


def memory_of(process: int) -> int:
    """Bytes of a process and its children together, with shared pages counted once."""
    total = 0
    with suppress(OSError):
        lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
        total += sum(1024 * int(line.split()[1]) for line in lines if line.startswith("Pss:"))
        total += sum(map(memory_of, map(int, Path(f"/proc/{process}/task/{process}/children").read_text().split())))
    return total


def start(recipe: dict[str, object]) -> tuple[list[float], int]:
    process, peak = subprocess.Popen([sys.executable, "-c", START, json.dumps(recipe)], stdout=subprocess.PIPE), 0
    while process.poll() is None:
        peak = max(peak, memory_of(process.pid))
        time.sleep(1)
    return json.loads(process.communicate()[0]), peak


def measure(count: int, workers: int, array: bool) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        write_chats(file := Path(folder) / "chats.json", count, array)
        data = {"train": str(file), "cache": folder, "workers": workers}
        recipe: dict[str, object] = {"llm": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "data": data}
        ((_, first, tokens), peak), ((imports, second, _), _) = start(recipe), start(recipe)
    return {
        "samples": count,
        "container": "JSON array" if array else "JSON Lines",
        "processes": workers,
        "mean_tokens": round(tokens),
        "first_start_s": round(first, 1),
        "samples_per_s_per_core": round(count / first / workers),
        "peak_gb": round(peak / 1e9, 2),
        "second_start_s": round(second, 2),
        "imports_s": round(imports, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--array", action="store_true", help="one JSON array in place of JSON Lines")
    args = parser.parse_args()
    for count in args.samples:
        print(json.dumps(measure(count, args.processes, args.array)), flush=True)


if __name__ == "__main__":
    main()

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

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "what colour is the small bird that sits on a tree near the river and why does it sing so early in spring"
# What `train` does before it loads weights. It runs in a process of its own, so that its memory can be watched.
START = """
import json, os, sys, time
started = time.perf_counter()
from motley import recipe
from motley.data.index.fingerprint import Fingerprint
from motley.engine.logging.reporter import Silent
from motley.engine.prepare import prepare

def cpu_seconds():
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system

imported = time.perf_counter()
cpu_of_imports = cpu_seconds()
job, _ = prepare(recipe.load(json.loads(sys.argv[1])), 1, Silent())
Fingerprint.of(job.train)
job.train.sizes(job.order().samples(range(32)))
print(json.dumps({
    "imports_s": imported - started,
    "wall_s": time.perf_counter() - imported,
    "cpu_s": cpu_seconds() - cpu_of_imports,
    "mean_tokens": float(job.train.tokens.mean()),
}))
"""


def write_chats(file: Path, count: int, array: bool) -> None:
    rng = random.Random(0)
    words = TEXT.split()

    def message(role: str) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(words, k=rng.randint(5, 25)))}

    with file.open("w") as stream:
        for number in range(count):
            if array:
                stream.write("," if number else "[")
            print(json.dumps({"messages": [message("user"), message("assistant")]}), file=stream)
        if array:
            stream.write("]")


def memory_of(process: int) -> int:
    """Bytes of a process and its children together, with shared pages counted once."""
    total = 0
    with suppress(OSError):
        lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
        total += sum(1024 * int(line.split()[1]) for line in lines if line.startswith("Pss:"))
        children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
        total += sum(memory_of(int(child)) for child in children)
    return total


def start(recipe: dict[str, object]) -> dict[str, float]:
    """The figures that `START` prints, and its peak of memory."""
    process = subprocess.Popen([sys.executable, "-c", START, json.dumps(recipe)], stdout=subprocess.PIPE)
    peak = 0
    while process.poll() is None:
        peak = max(peak, memory_of(process.pid))
        time.sleep(1)
    return json.loads(process.communicate()[0]) | {"peak_bytes": peak}


def measure(count: int, workers: int, array: bool) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "chats.json"
        write_chats(file, count, array)
        data = {"train": str(file), "cache": folder, "workers": workers}
        recipe: dict[str, object] = {"llm": {"model": MODEL}, "data": data}
        first = start(recipe)
        second = start(recipe)
    return {
        "samples": count,
        "container": "JSON array" if array else "JSON Lines",
        "processes": workers,
        "mean_tokens": round(first["mean_tokens"]),
        "first_start_s": round(first["wall_s"], 1),
        "samples_per_s_per_core": round(count / first["wall_s"] / workers),
        "samples_per_cpu_s": round(count / first["cpu_s"]),  # which other work on the machine changes less
        "peak_gb": round(first["peak_bytes"] / 1e9, 2),
        "second_start_s": round(second["wall_s"], 2),
        "imports_s": round(second["imports_s"], 1),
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

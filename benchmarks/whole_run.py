"""`motley train` on the DENSE workload with photographs: its start, its waits for data and saves, and a feature cache.

It runs twice. The first run compiles and fills the cache; the second finds both.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

from files import WORKLOADS, figures, workloads

from motley.engine.logging.metrics import read_metrics


def train(recipe: Path, output: Path, overrides: list[str]) -> tuple[float, float]:
    """The seconds from the command's start until its first step is logged, and until it ends."""
    command = [sys.executable, "-m", "motley", "train", str(recipe), f"output={output}", *overrides]
    started = perf_counter()
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        while process.poll() is None and not read_metrics(output):
            sleep(0.1)
        first_step_logged = perf_counter()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return first_step_logged - started, perf_counter() - started


def measure(recipe: Path, output: Path, overrides: list[str]) -> dict[str, object]:
    until_first_step_s, whole_command_s = train(recipe, output, overrides)
    steps = read_metrics(output)
    for number, step in enumerate(steps):
        samples = workloads.dense_step(number)
        expected = sum(sample.tokens for sample in samples), sum(sample.supervised for sample in samples)
        if (step["tokens"], step["supervised_tokens"]) != expected:
            raise SystemExit(f"step {number + 1} is not the workload's: {step}")
    seconds = [step["tokens"] / step["tokens_per_s"] for step in steps]
    return {
        "run": output.name,
        **figures("dense", steps),
        "until_first_step_s": round(until_first_step_s),
        "step_s": round(median(seconds), 3),
        "save_pause_s": [round(step["save_pause_s"], 3) for step in steps if "save_pause_s" in step],
        **{name: sum(step[name] for step in steps) for name in ("cache_hits", "cache_misses")},
        "whole_command_s": round(whole_command_s),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="of the recipe")
    parser.add_argument("--steps", type=int, default=32, help="the workers prepare up to 16 ahead")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # With empty caches, a first step takes what it does on a new machine.
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "TRITON_CACHE_DIR": f"{folder}/triton"}
        recipe = WORKLOADS["dense"].write(folder, args.steps, photos=True)
        # No rolling checkpoint falls due in so short a run, but the disk would need room for one.
        shared = [f"encoders.image.cache={folder / 'features'}", "train.save_minutes=0", *args.overrides]
        print(json.dumps(measure(recipe, folder / "first", [f"train.save_every={args.steps // 2}", *shared])))
        shutil.rmtree(folder / "first")
        print(json.dumps(measure(recipe, folder / "second", shared)))


if __name__ == "__main__":
    main()

"""`motley train` on the DENSE workload, from files on disk, and then a peer on the same card."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from files import PEERS, STEPS, WORKLOADS, speed, workloads


def measure(overrides: list[str], photos: bool, count: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        recipe, started = WORKLOADS["dense"].write(Path(folder), count, photos), perf_counter()
        subprocess.run([sys.executable, "-m", "motley", "train", recipe, *overrides], check=True, stdout=sys.stderr)
        took = perf_counter() - started
        steps = [json.loads(line) for line in (Path(folder) / "run" / "metrics.jsonl").read_text().splitlines()]
    for number, step in enumerate(steps):
        samples = workloads.dense_step(number)
        expected = sum(sample.tokens for sample in samples), sum(sample.supervised for sample in samples)
        if (step["tokens"], step["supervised_tokens"]) != expected:
            raise SystemExit(f"step {number + 1} is not the workload's: {step}")
    flops = [workloads.model_flops(n) * step["tokens_per_s"] / step["tokens"] for n, step in enumerate(steps)]
    timed = steps[workloads.WARMUP_STEPS :]
    seconds = [step["tokens"] / step["tokens_per_s"] for step in timed]
    half = len(timed) // 2  # earlier steps were prepared while the first one compiled
    return {
        "trainer": "motley",
        "overrides": overrides,
        "photos": photos,
        **speed([step["tokens_per_s"] for step in steps]),
        "model_tflops": round(median(flops[workloads.WARMUP_STEPS :]) / 1e12, 1),
        "peak_gib": round(steps[-1]["peak_gib"], 1),
        "first_loss": round(steps[0]["loss"], 4),
        "first_step_s": round(steps[0]["tokens"] / steps[0]["tokens_per_s"], 1),
        "step_s": round(median(seconds), 3),
        "data_wait_share": round(sum(step["data_wait_s"] for step in timed[half:]) / sum(seconds[half:]), 4),
        "save_pause_s": [round(step["save_pause_s"], 3) for step in steps if "save_pause_s" in step],
        "whole_command_s": round(took),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="of Motley's recipe")
    parser.add_argument(
        "--peer", nargs="*", default=["compiled"], help="those of peers/dense.py; they need liger-kernel"
    )
    parser.add_argument("--photos", action="store_true", help="larger photographs in place of noise of the right size")
    parser.add_argument("--steps", type=int, default=STEPS, help="Motley's; its workers prepare up to 16 ahead")
    args = parser.parse_args()
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    print(json.dumps(measure(args.overrides, args.photos, args.steps)), flush=True)
    for peer in args.peer:
        subprocess.run([sys.executable, "dense.py", "--peer", peer], cwd=PEERS, check=True)


if __name__ == "__main__":
    main()

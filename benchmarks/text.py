"""Motley on the HYBRID and MoE workloads, from files on disk, and then their peer on the same card."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import torch
from files import PEERS, STEPS, WORKLOADS, speed, workloads
from torch.profiler import ProfilerActivity, profile

from motley import recipe as recipes
from motley.engine.report import Silent
from motley.engine.trainer import Trainer
from motley.engine.world import Seating, join
from motley.tasks.prepare import prepare


def slowest_kernels(step: Callable[[], object]) -> dict[str, float]:
    """Milliseconds by kernel in one more step."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        step()
        torch.cuda.synchronize()
    times: Counter[str] = Counter()
    for event in trace.events():
        times[event.name[:70]] += event.device_time / 1e3
    return {name: round(took, 1) for name, took in [("all", times.total()), *times.most_common(30)]}


def measure(workload: str, overrides: list[str], profiled: bool) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        job, _ = prepare(recipes.load(WORKLOADS[workload].write(Path(folder)), overrides), 1, Silent())
        with join(job.recipe.train, Seating()) as world:
            trainer, steps = Trainer(job, world, Silent()), []
            with trainer.feed() as feed:
                for _ in range(STEPS):
                    started = perf_counter()
                    metrics = trainer.step(inputs := next(feed), feed)
                    torch.cuda.synchronize()
                    steps.append({**metrics, "seconds": perf_counter() - started})
            if profiled:
                print(json.dumps(slowest_kernels(lambda: trainer.step(inputs)), indent=1), file=sys.stderr)
    return {
        "trainer": "motley",
        "workload": workload,
        **speed([step["tokens"] / step["seconds"] for step in steps]),
        "peak_gib": round(steps[-1]["peak_gib"], 1),
        "first_loss": round(steps[0]["loss"], 4),
        "last_loss": round(steps[-1]["loss"], 4),
        "first_step_s": round(steps[0]["seconds"], 1),
        "card": torch.cuda.get_device_name(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=[*(f"hybrid-{tokens}" for tokens in workloads.HYBRID_CHECKPOINTING), "moe"])
    parser.add_argument("overrides", nargs="*", help="of Motley's recipe")
    parser.add_argument("--no-peer", action="store_true", help="peers/README.md says what the peers need")
    parser.add_argument("--profile", action="store_true", help="list the kernels that Motley spends most time in")
    args = parser.parse_args()
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if args.no_peer:
        print(json.dumps(measure(args.workload, args.overrides, args.profile)), flush=True)
        return
    subprocess.run([sys.executable, *sys.argv, "--no-peer"], check=True)  # apart, so that it gives its memory back
    tokens = args.workload.partition("-")[2]
    for peer in [["hybrid.py", "--tokens", tokens]] if tokens else [["moe.py"], ["moe.py", "--compile"]]:
        subprocess.run([sys.executable, *peer], cwd=PEERS, check=True)


if __name__ == "__main__":
    main()

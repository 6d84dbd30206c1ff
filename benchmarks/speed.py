"""Motley on the peers' workloads, from files on disk, and each one's fastest peer on the same card."""

import argparse
import contextlib
import io
import json
import operator
import os
import runpy
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

import torch
from files import MOE, PEERS, STEPS, WORKLOADS, speed, workloads
from torch.profiler import ProfilerActivity, profile
from turns import Turn, in_turns, job_of, shallow

from motley.engine.job import Job
from motley.engine.report import Silent
from motley.engine.trainer import Trainer
from motley.engine.world import Seating, join

PEER_OF = {
    **dict.fromkeys(["dense", "dense-fp8"], "dense.py --peer compiled"),
    **{f"hybrid-{tokens}": f"hybrid.py --tokens {tokens}" for tokens in workloads.HYBRID_CHECKPOINTING},
    "moe": "moe.py --compile",
}


def slowest_kernels(step: Callable[[], object]) -> dict[str, float]:
    """Milliseconds by kernel in one more step. cuBLAS's are taken together."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        step()
        torch.cuda.synchronize()
    times: Counter[str] = Counter()
    for event in trace.events():
        times["matmuls" if event.name.startswith("nvjet") else event.name[:70]] += event.device_time / 1e3
    return {name: round(took, 1) for name, took in [("all", times.total()), *times.most_common(30)]}


def measure(job: Job, profiled: bool) -> dict[str, object]:
    with join(job.recipe.train, Seating()) as world:
        trainer, steps = Trainer(job, world, Silent()), []
        with trainer.feed() as feed:
            for _ in range(trainer.steps):
                started = perf_counter()
                metrics = trainer.step(inputs := next(feed), feed)
                torch.cuda.synchronize()
                steps.append({**metrics, "seconds": perf_counter() - started})
        kernels = {"kernels_ms": slowest_kernels(lambda: trainer.step(inputs))} if profiled else {}
    losses = {"first_loss": round(steps[0]["loss"], 4), "last_loss": round(steps[-1]["loss"], 4)}
    rates = speed([step["tokens"] / step["seconds"] for step in steps])
    return {
        **rates,
        "peak_gib": round(steps[-1]["peak_gib"], 1),
        **losses,
        "card": torch.cuda.get_device_name(),
        **kernels,
    }


def motley(name: str, overrides: list[str], profiled: bool, turn: Turn) -> None:
    with tempfile.TemporaryDirectory() as folder:
        job = job_of(WORKLOADS[name], Path(folder) / "whole", STEPS, overrides)
        small = job_of(shallow(WORKLOADS[name]), Path(folder) / "shallow", workloads.WARMUP_STEPS + 1, overrides)
        with turn.after(lambda: measure(small, False)):
            print(json.dumps({"trainer": "motley", "workload": name, **measure(job, profiled)}), flush=True)


def peer(command: str, turn: Turn) -> None:
    """The peer's own script, unchanged."""

    def run() -> None:
        script, *arguments = command.split()
        with patch.object(sys, "argv", [script, *arguments]):
            runpy.run_path(str(PEERS / script), run_name="__main__")

    def warm_up() -> None:
        with contextlib.ExitStack() as changes, contextlib.redirect_stdout(io.StringIO()):
            for config in (workloads.LLM, workloads.ENCODER, MOE):
                changes.enter_context(patch.dict(config, num_hidden_layers=1))
            changes.enter_context(patch.dict(MOE, vocab_size=1024))
            changes.enter_context(patch.dict(workloads.HYBRID, hybrid_override_pattern="M*-"))
            run()

    sys.path.insert(0, str(PEERS))  # its `dense`, not the one beside this file
    with turn.after(warm_up):
        run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--set", nargs="+", default=[], help="overrides of Motley's recipe")
    parser.add_argument("--peers", nargs="*", help="workloads whose peers run; peers/README.md says what they need")
    parser.add_argument("--profile", action="store_true", help="list the kernels that Motley spends most time in")
    args = parser.parse_args()
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    commands = dict.fromkeys(PEER_OF[name] for name in (args.workloads if args.peers is None else args.peers))
    ours = [(motley, name, args.set, args.profile) for name in args.workloads]
    in_turns(operator.call, ours + [(peer, own) for own in commands])


if __name__ == "__main__":
    main()

"""Motley on the peers' workloads, from files on disk, and each one's fastest peer on the same card."""

import argparse
import contextlib
import gc
import io
import json
import operator
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from files import MOE, PEERS, WORKLOADS, figures, qwen3_5, vlm_workload, with_quick_weights, workloads
from torch.profiler import ProfilerActivity, profile
from triton.runtime import Autotuner
from turns import Turn, in_turns, whole_and_shallow

from motley.engine.job import Job
from motley.engine.logging.reporter import Silent
from motley.engine.runtime.world import LaunchInfo, join
from motley.engine.trainer import Trainer
from motley.tasks.bench import timed_steps

PEERS_OF = {
    **{name: ["dense.py --peer compiled"] for name in ("dense", "dense-fp8", "dense-muon")},
    **{f"hybrid-{tokens}": [f"hybrid.py --tokens {tokens}"] for tokens in workloads.HYBRID_CHECKPOINTING},
    "moe": ["moe.py --compile"],
    "vlm": ["vlm.py", "vlm_trl.py"],
    "video": [],
    "qwen3.5-2b": ["qwen3_5.py", "vlm_trl.py --model qwen3.5"],
    "qwen3.5-9b-lora": ["qwen3_5_unsloth.py"],
    "delta": ["../delta.py"],  # which times Motley's too
    "towers": ["../towers.py", "../towers.py --without-kernels"],
    "scan": ["../scan.py --tokens 32768"],  # which times Motley's too
}
# Beside the others, these would crowd the card while all compile.
ON_REQUEST = ("vlm", "video", "towers", "delta", "qwen3.5-2b", "qwen3.5-9b-lora")


def slowest_kernels(step: Callable[[], object]) -> dict[str, float]:
    """Milliseconds by kernel in one more step. cuBLAS's are taken together."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        step()
        torch.cuda.synchronize()
    times: Counter[str] = Counter()
    for event in trace.events():
        times["matmuls" if event.name.startswith("nvjet") else event.name[:70]] += event.device_time / 1e3
    return {name: round(took, 1) for name, took in [("all", times.total()), *times.most_common(30)]}


def run(job: Job, count: int, profiled: bool = False) -> tuple[list[dict[str, Any]], dict[str, float]]:
    """The metrics of so many steps; and if asked, the kernels of one more."""
    with join(job.recipe.train, LaunchInfo()) as world:
        trainer = Trainer(job, world, Silent())
        with trainer.feed() as feed:
            steps = timed_steps(trainer, feed, count)
            return steps, slowest_kernels(lambda: trainer.step(next(feed), feed)) if profiled else {}


@with_quick_weights
def motley(name: str, overrides: list[str], profiled: bool, turn: Turn) -> None:
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as folder:
        job, small = whole_and_shallow(workload, Path(folder), workload.steps + 1, overrides)
        with turn.after(lambda: run(small, 2)):
            steps, kernels = run(job, workload.steps, profiled)
    line = {"trainer": "motley", "workload": name, **figures(name, steps), "card": torch.cuda.get_device_name()}
    print(json.dumps(line | {"kernels_ms": kernels}), flush=True)


def peer(command: str, turn: Turn) -> None:
    """A script of its own, unchanged."""

    def whole() -> None:
        script, *arguments = command.split()
        with patch.object(sys, "argv", [script, *arguments]):
            runpy.run_path(str(PEERS / script), run_name="__main__")

    def warm_up() -> None:
        with contextlib.ExitStack() as changes, contextlib.redirect_stdout(io.StringIO()):
            for config in (workloads.LLM, workloads.ENCODER, MOE, vlm_workload.TEXT):
                changes.enter_context(patch.dict(config, num_hidden_layers=1))
            changes.enter_context(patch.dict(vlm_workload.TOWER, depth=1, deepstack_visual_indexes=[0]))
            changes.enter_context(patch.dict(qwen3_5.TEXT_2B, num_hidden_layers=4))  # the fourth has attention
            changes.enter_context(patch.dict(qwen3_5.SMALL_TOWER, depth=1))
            changes.enter_context(patch.dict(MOE, vocab_size=1024))
            changes.enter_context(patch.dict(workloads.HYBRID, hybrid_override_pattern="M*-", vocab_size=1024))
            whole()

    with turn.after(warm_up):
        for tuner in (own for own in gc.get_objects() if issubclass(type(own), Autotuner)):
            tuner.cache.clear()  # it has timed its choices on a busy card
        warm_up()  # so that no timed step tunes for a size that is new to it
        whole()


def unsloth(command: list[str], turn: Turn) -> None:
    """In a process of its own, since Unsloth must be imported first. That is done while the others compile."""
    script, *arguments = command
    paths = os.pathsep.join(os.environ.get(name, "") for name in ("UNSLOTH_PATH", "PYTHONPATH")).split(os.pathsep)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in paths if path)}
    with tempfile.TemporaryDirectory() as folder:  # Unsloth writes a cache into its working directory
        imported = Path(folder) / "imported"
        whole_command = [sys.executable, str(PEERS.absolute() / script), *arguments, "--wait", str(imported)]
        with subprocess.Popen(whole_command, stdin=subprocess.PIPE, cwd=folder, env=environment) as process:

            def await_imports() -> None:
                while not imported.exists() and process.poll() is None:
                    time.sleep(0.2)

            with turn.after(await_imports):
                process.communicate(b"\n")
    sys.exit(process.returncode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    unasked = [name for name in PEERS_OF if name not in ON_REQUEST]
    parser.add_argument("workloads", nargs="*", default=unasked, help=f"of {', '.join(PEERS_OF)}")
    parser.add_argument("--set", nargs="+", default=[], help="overrides of Motley's recipe")
    parser.add_argument("--peers", nargs="*", help="workloads whose peers run; peers/README.md says what they need")
    parser.add_argument("--profile", action="store_true", help="list the kernels that Motley spends most time in")
    args = parser.parse_args()
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    os.environ["FLA_CACHE_RESULTS"] = "0"  # or it would keep the choices that it timed on a busy card
    with_peers = args.workloads if args.peers is None else args.peers
    commands = dict.fromkeys(command for name in with_peers for command in PEERS_OF[name])
    ours = [(motley, name, args.set, args.profile) for name in args.workloads if name in WORKLOADS]
    peers = [(unsloth, command.split()) if "unsloth" in command else (peer, command) for command in commands]
    in_turns(operator.call, ours + peers)


if __name__ == "__main__":
    main()

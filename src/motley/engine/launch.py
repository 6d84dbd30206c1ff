"""Ranks on this machine, forked from one process that has done the imports."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import torch

from motley.engine.world import Seating, cores
from motley.errors import MotleyError, RankFailed

Result = TypeVar("Result")
PRELOADED = [
    "motley.engine.trainer",
    "torch.utils.tensorboard",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("clip", "dinov2", "radio", "siglip", "vit")),
]


class _Failure(NamedTuple):
    moment: float
    error: Exception


def warm_up() -> None:
    """Let the ranks' imports begin, while the caller does something else."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    forkserver.ensure_running()


def launch(work: Callable[[Seating], Result], ranks: int) -> Result:
    """Run `work` on every rank, and return the first rank's result. The first failure ends them all."""
    if ranks == 1:
        return work(Seating())
    warm_up()
    context = multiprocessing.get_context("forkserver")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    processes, pipes = [], {}
    with tempfile.TemporaryDirectory(prefix="motley-") as folder:  # a file store, since torch's TCP one listens widely
        try:
            for rank in range(ranks):
                seating = Seating(rank, ranks, rank, ranks, f"file://{Path(folder) / 'store'}")
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(target=_serve, args=(work, seating, environment, writer))
                process.start()
                writer.close()
                processes.append(process)
                pipes[reader] = rank
            return _collect(pipes, processes)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


def _collect(pipes: dict[Any, int], processes: list[Any]) -> Any:
    """Outcomes are polled as well as awaited: a dead rank's data workers may hold its pipe open."""
    results = {}
    while pipes:
        wait(list(pipes), timeout=0.5)
        failures = []
        for pipe, rank in list(pipes.items()):
            if processes[rank].is_alive() and not pipe.poll():
                continue
            del pipes[pipe]
            try:
                outcome = pipe.recv() if pipe.poll() else _death(rank, processes[rank])
            except EOFError:
                outcome = _death(rank, processes[rank])
            if isinstance(outcome, _Failure):
                failures.append(outcome)
            results[rank] = outcome
        if failures:
            raise min(failures, key=lambda failure: failure.moment).error
    return results[0]


def _death(rank: int, process: Any) -> _Failure:
    process.join()
    code = process.exitcode
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    return _Failure(0.0, RankFailed(f"rank {rank} {how}"))


def _serve(work: Callable[[Seating], Any], seating: Seating, environment: dict[str, str], pipe: Connection) -> None:
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # locks made otherwise are reported as leaked when a rank ends
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher answers for all
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    if "OMP_NUM_THREADS" not in environment:
        torch.set_num_threads(max(cores() // seating.size, 1))
    try:
        outcome = work(seating)
    except MotleyError as error:
        outcome = _Failure(monotonic(), MotleyError(str(error)))
    except Exception:
        outcome = _Failure(monotonic(), RankFailed(f"rank {seating.rank} failed:\n{traceback.format_exc()}"))
    sys.stdout.flush()
    pipe.send(outcome)
    threading.Event().wait()  # leaving now would raise in the ranks still at work, and hide the first cause


def _end_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)

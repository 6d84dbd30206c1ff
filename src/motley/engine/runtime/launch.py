"""Ranks on this machine, forked from one process that has done the imports."""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, TypeVar, cast

import torch

from motley.engine.runtime.world import LaunchInfo
from motley.errors import MotleyError, OutOfMemory, RankFailed, Stopped
from motley.lifetime import cores, end_with_parent, stop_requests

Result = TypeVar("Result")
ENCODERS = ("clip", "dinov2", "radio", "siglip", "siglip2", "vit", "wav2vec2", "whisper")
PRELOADED = [
    "motley.engine.trainer",
    "pandas",  # pyarrow imports it where it is installed
    "torch.utils.tensorboard",
    *(f"transformers.models.{name}.modeling_{name}" for name in ENCODERS),
]


class _Failure(NamedTuple):
    moment: float
    error: BaseException


def warm_up() -> None:
    """Let the ranks' imports begin, while the caller does something else."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    forkserver.ensure_running()


def launch(work: Callable[[LaunchInfo], Result], ranks: int) -> Result:
    """Run `work` on every rank, and return the first rank's result. The first failure ends them all.

    A request to stop is passed on to the ranks as SIGTERM.
    """
    if ranks == 1:
        return work(LaunchInfo())
    warm_up()
    context = multiprocessing.get_context("forkserver")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    processes: list[Any] = []
    pipes: dict[Any, int] = {}
    with tempfile.TemporaryDirectory(prefix="motley-") as folder:  # a file store, since torch's TCP one listens widely
        try:
            for rank in range(ranks):
                launch_info = LaunchInfo(rank, ranks, rank, ranks, f"file://{Path(folder) / 'store'}")
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(target=_serve, args=(work, launch_info, environment, writer))
                process.start()
                writer.close()
                processes.append(process)
                pipes[reader] = rank
            with stop_requests(lambda: _send(signal.SIGTERM, processes)) as request:
                try:
                    return _collect(pipes, processes)
                except Stopped as stopped:
                    raise Stopped(request.signal or stopped.signal) from None
        finally:
            _send(signal.SIGKILL, processes)
            for process in processes:
                process.join()
                process.close()  # ends it too, if the process that forked it is gone


def _send(number: int, processes: list[Any]) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            if process.is_alive():
                os.kill(process.pid, number)


def _collect(pipes: dict[Any, int], processes: list[Any]) -> Any:
    results = {}
    while pipes:
        failures = []
        for pipe in wait(list(pipes)):
            rank = pipes.pop(pipe)
            try:
                results[rank] = cast(Connection, pipe).recv()
            except (EOFError, OSError):
                results[rank] = _death(rank, processes[rank])
            if isinstance(results[rank], _Failure):
                failures.append(results[rank])
        if failures:
            raise min(failures, key=lambda failure: failure.moment).error
    if isinstance(results[0], Stopped):
        raise results[0]
    return results[0]


def _death(rank: int, process: Any) -> _Failure:
    process.join()
    if (code := process.exitcode) == -signal.SIGTERM:  # it had nothing to save yet
        return _Failure(0.0, Stopped(signal.SIGTERM))
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    return _Failure(0.0, RankFailed(f"rank {rank} {how}"))


def _serve(
    work: Callable[[LaunchInfo], Any], launch_info: LaunchInfo, environment: dict[str, str], pipe: Connection
) -> None:
    gc.freeze()  # else collections would walk, and so copy, all that was imported before the fork
    end_with_parent()
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # locks made otherwise are reported as leaked when a rank ends
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher answers for all
    os.register_at_fork(after_in_child=pipe.close)  # so that it closes when this process dies
    if "OMP_NUM_THREADS" not in environment:
        torch.set_num_threads(max(cores() // launch_info.size, 1))
    once = threading.Lock()

    def finish(outcome: Any) -> None:
        if once.acquire(blocking=False):
            pipe.send(outcome)

    try:
        outcome = work(replace(launch_info, abort=lambda error: finish(_Failure(0.0, error))))
    except Stopped as stopped:
        outcome = _Failure(monotonic(), stopped) if stopped.alone else stopped
    except MotleyError as error:
        outcome = _Failure(monotonic(), (OutOfMemory if isinstance(error, OutOfMemory) else MotleyError)(str(error)))
    except Exception:
        outcome = _Failure(monotonic(), RankFailed(f"rank {launch_info.rank} failed:\n{traceback.format_exc()}"))
    sys.stdout.flush()
    finish(outcome)
    threading.Event().wait()  # leaving now would raise in the ranks still at work, and hide the first cause

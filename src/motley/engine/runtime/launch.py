"""Ranks on this machine, forked from one process that has done the imports."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, TypeVar, cast

import torch

from motley import plugins
from motley.engine.runtime.launch_info import LaunchInfo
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
FIRST_CAUSE = 0.0  # the time given to a rank's death or hang, so that it goes before the errors that it causes


class _Failure(NamedTuple):
    time: float  # on the monotonic clock
    error: BaseException


def warm_up() -> None:
    """Lets the ranks' imports begin, while the caller does something else."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    forkserver.ensure_running()


def launch(work: Callable[[LaunchInfo], Result], ranks: int, plugin_names: Sequence[str] | None = None) -> Result:
    """Runs `work` on every rank, and returns the first rank's result. The first failure ends them all.

    Each new process imports the plugins before it unpickles `work`, which may hold their classes. A request to stop is
    passed on to the ranks as SIGTERM.
    """
    if ranks == 1:
        return work(LaunchInfo())
    warm_up()
    context = multiprocessing.get_context("forkserver")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    pickled_work = pickle.dumps(work)
    processes: list[BaseProcess] = []
    rank_of_pipe: dict[Connection, int] = {}
    with tempfile.TemporaryDirectory(prefix="motley-") as folder:
        store = f"file://{Path(folder) / 'store'}"  # a file, since torch's TCP store listens on every interface
        try:
            for rank in range(ranks):
                launch_info = LaunchInfo(rank=rank, size=ranks, local_rank=rank, local_size=ranks, store=store)
                reader, writer = context.Pipe(duplex=False)
                arguments = (pickled_work, plugin_names, launch_info, environment, writer)
                process: BaseProcess = context.Process(target=_run_rank, args=arguments)
                process.start()
                writer.close()
                processes.append(process)
                rank_of_pipe[reader] = rank
            with stop_requests(lambda: _send_signal(signal.SIGTERM, processes)) as request:
                try:
                    return _wait_for_ranks(rank_of_pipe, processes)
                except Stopped as stopped:
                    raise Stopped(request.signal or stopped.signal) from None
        finally:
            _send_signal(signal.SIGKILL, processes)
            for process in processes:
                process.join()
                process.close()  # ends it too, if the process that forked it is gone


def _send_signal(number: int, processes: list[BaseProcess]) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            if process.is_alive():
                os.kill(cast(int, process.pid), number)


def _wait_for_ranks(rank_of_pipe: dict[Connection, int], processes: list[BaseProcess]) -> Any:
    """Returns the first rank's result once all ranks are done, or raises the earliest failure as soon as one comes."""
    outcomes = {}
    while rank_of_pipe:
        failures = []
        for pipe in cast(list[Connection], wait(list(rank_of_pipe))):
            rank = rank_of_pipe.pop(pipe)
            try:
                outcomes[rank] = pipe.recv()
            except (EOFError, OSError):
                outcomes[rank] = _death_of(rank, processes[rank])
            if isinstance(outcomes[rank], _Failure):
                failures.append(outcomes[rank])
        if failures:
            raise min(failures, key=lambda failure: failure.time).error
    if isinstance(outcomes[0], Stopped):
        raise outcomes[0]
    return outcomes[0]


def _death_of(rank: int, process: BaseProcess) -> _Failure:
    """The failure of a rank that has ended without sending an outcome."""
    process.join()
    status = cast(int, process.exitcode)
    if status == -signal.SIGTERM:  # it had nothing to save yet
        return _Failure(FIRST_CAUSE, Stopped(signal.SIGTERM))
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    return _Failure(FIRST_CAUSE, RankFailed(f"rank {rank} {how}"))


def _run_rank(
    pickled_work: bytes,
    plugin_names: Sequence[str] | None,
    launch_info: LaunchInfo,
    environment: dict[str, str],
    pipe: Connection,
) -> None:
    """A rank's process: it does the work, sends the launcher one outcome, and waits to be ended."""
    _set_up_process(launch_info, environment, pipe)
    sent = threading.Lock()  # the watchdog's thread may send too

    def send_once(outcome: Any) -> None:
        if sent.acquire(blocking=False):
            pipe.send(outcome)

    def abort(error: Exception) -> None:
        send_once(_Failure(FIRST_CAUSE, error))

    try:
        plugins.load(plugin_names)
        work = pickle.loads(pickled_work)
        outcome = work(replace(launch_info, abort=abort))
    except Stopped as stopped:
        outcome = _Failure(monotonic(), stopped) if stopped.alone else stopped
    except MotleyError as error:
        # Other subclasses have constructors of their own, and would not survive pickling.
        error_class = OutOfMemory if isinstance(error, OutOfMemory) else MotleyError
        outcome = _Failure(monotonic(), error_class(str(error)))
    except Exception:
        outcome = _Failure(monotonic(), RankFailed(f"rank {launch_info.rank} failed:\n{traceback.format_exc()}"))
    sys.stdout.flush()
    send_once(outcome)
    threading.Event().wait()  # leaving now would raise in the ranks still at work, and hide the first cause


def _set_up_process(launch_info: LaunchInfo, environment: dict[str, str], pipe: Connection) -> None:
    gc.freeze()  # else collections would walk, and so copy, all that was imported before the fork
    end_with_parent()
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # locks made otherwise are reported as leaked when a rank ends
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher answers for all
    os.register_at_fork(after_in_child=pipe.close)  # so that the pipe closes when this process dies
    if "OMP_NUM_THREADS" not in environment:
        torch.set_num_threads(max(cores() // launch_info.size, 1))

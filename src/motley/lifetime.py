"""Cores, signals, and processes that end with the one that started them. Nothing here is slow to import."""

import errno
import fcntl
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, TextIO

from motley.errors import Stopped

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
CLOSED_OUTPUT = {errno.EPIPE: signal.SIGPIPE, errno.EIO: signal.SIGHUP}  # the signal that each error stands for


def cores() -> int:
    """The number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@dataclass(eq=False)
class StopRequest:
    """Remembers the first signal that has asked the work to stop, and calls `on_first` when it comes."""

    on_first: Callable[[], object] = lambda: None
    signal: int = 0  # while none has come

    def note(self, number: int) -> None:
        if not self.signal:
            self.signal = number
            self.on_first()


_open_requests: list[StopRequest] = []  # of the `stop_requests` blocks that are running, the innermost last


@contextmanager
def stop_requests(on_first: Callable[[], object]) -> Iterator[StopRequest]:
    """In here, SIGTERM, a hang-up and the first Ctrl-C are only noted. The second Ctrl-C interrupts."""
    request = StopRequest(on_first)
    presses = 0

    def handle(number: int, _: Any) -> None:
        nonlocal presses
        if number == signal.SIGINT:
            presses += 1
        if presses > 1:
            raise KeyboardInterrupt
        request.note(number)

    previous_handlers = {number: signal.signal(number, handle) for number in _catchable_stop_signals()}
    _open_requests.append(request)
    try:
        yield request
    finally:
        _open_requests.remove(request)
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _catchable_stop_signals() -> list[signal.Signals]:
    """Only the main thread may set handlers. A signal that is ignored, as under nohup, or handled in C is left so."""
    if threading.current_thread() is not threading.main_thread():
        return []
    return [number for number in STOP_SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]


@contextmanager
def stops_deferred() -> Iterator[None]:
    """A request to stop that comes in here takes effect at the end, as it would have at once."""
    request = StopRequest()
    try:
        with stop_requests(lambda: None) as request:
            yield
    finally:
        if request.signal == signal.SIGPIPE:  # Python ignores the signal itself
            raise Stopped(request.signal, alone=True)
        if request.signal:
            signal.raise_signal(request.signal)


@contextmanager
def stops_raised() -> Iterator[None]:
    """In here, a stop signal that would kill the process raises `Stopped`. The program's own handlers stay."""
    fatal = [number for number in _catchable_stop_signals() if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, _raise_stopped)
    try:
        yield
    finally:
        if fatal:
            _make_stops_fatal()


def _raise_stopped(number: int, _: Any) -> None:
    if not isinstance(sys.exception(), Stopped):  # Slurm and torchrun each send one, and the first is being handled
        raise Stopped(number, alone=True)


def _make_stops_fatal() -> None:
    for number in _catchable_stop_signals():
        if signal.getsignal(number) is _raise_stopped:
            signal.signal(number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_make_stops_fatal)  # a pool ends its workers by SIGTERM


@contextmanager
def stop_if_closed(stream: TextIO) -> Iterator[None]:
    """A pipe or terminal that has closed is a request to stop, like a signal. Later output to it is discarded."""
    try:
        yield
    except OSError as error:
        if error.errno not in CLOSED_OUTPUT:
            raise
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        if not _open_requests:
            raise Stopped(CLOSED_OUTPUT[error.errno], alone=True) from None
        _open_requests[-1].note(CLOSED_OUTPUT[error.errno])


def print_unbuffered(text: str) -> None:
    """Writes a line to standard error without a buffer. Unlike `print`, it is safe in a signal handler."""
    with suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Processes forked in here have the stop signals blocked, which terminals and schedulers send to all at once."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def end_with_parent(*_: object) -> None:
    """Makes this child process of `multiprocessing` exit when its parent does.

    A thread waits for that. On Linux the kernel also sends SIGKILL once the parent's pipe closes, which ends even a
    process that hangs with the GIL held.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, fcntl.fcntl(parent.sentinel, fcntl.F_GETFL) | os.O_ASYNC)
    _exit_after(parent.join)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


@cache
def end_with_torchrun() -> None:
    """Makes this rank exit when torchrun does, which leaves its ranks running if it is killed."""
    parent = os.getppid()

    def wait_until_orphaned() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)

    if under_torchrun():
        _exit_after(wait_until_orphaned)


def _exit_after(wait: Callable[[], object]) -> None:
    """Ends this process once `wait` returns, which it calls in a thread."""

    def run() -> None:
        wait()
        os._exit(1)

    threading.Thread(target=run, daemon=True).start()

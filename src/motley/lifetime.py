"""Cores, signals, and processes that end with the one that started them. Nothing here is slow to import."""

import errno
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
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(eq=False)
class StopRequest:
    on_first: Callable[[], object] = lambda: None
    signal: int = 0  # none yet

    def note(self, number: int) -> None:
        if not self.signal:
            self.signal = number
            self.on_first()


_open_requests: list[StopRequest] = []


@contextmanager
def stop_requests(on_first: Callable[[], object]) -> Iterator[StopRequest]:
    """In here, SIGTERM, a hang-up and the first Ctrl-C are only noted. The second Ctrl-C interrupts."""
    request = StopRequest(on_first)
    presses = 0

    def handle(number: int, _: Any) -> None:
        nonlocal presses
        presses += number == signal.SIGINT
        if presses > 1:
            raise KeyboardInterrupt
        request.note(number)

    may_listen = threading.current_thread() is threading.main_thread()
    heard = [number for number in STOP_SIGNALS if may_listen and signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, handle) for number in heard}
    _open_requests.append(request)
    try:
        yield request
    finally:
        _open_requests.remove(request)
        for number, handler in before.items():
            signal.signal(number, handler)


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


def say_at_once(text: str) -> None:
    """Unlike `print`, this may interrupt another `print`."""
    with suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))


@contextmanager
def deaf_children() -> Iterator[None]:
    """Processes forked in here never hear a request to stop, which terminals and schedulers send to all at once."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def end_with_parent(*_: object) -> None:
    """For a process of `multiprocessing`. On Linux the kernel sees to it, so it works in one that hangs."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, fcntl.fcntl(parent.sentinel, fcntl.F_GETFL) | os.O_ASYNC)
    _exit_after(parent.join)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


@cache
def end_with_torchrun() -> None:
    """A torchrun that is killed would leave its ranks running."""
    parent = os.getppid()

    def orphaned() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)

    if under_torchrun():
        _exit_after(orphaned)


def _exit_after(wait: Callable[[], object]) -> None:
    def run() -> None:
        wait()
        os._exit(1)

    threading.Thread(target=run, daemon=True).start()

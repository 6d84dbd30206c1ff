"""Work shared out over forked processes, with its results in order."""

import gc
import multiprocessing
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

from motley.lifetime import end_with_parent, stop_signals_blocked

Result = TypeVar("Result")
FEW_TASKS = 4  # so few are not worth a process
TASKS_AHEAD = 3  # for each process

_work: Callable[[Any], Any]  # in a worker process


def in_order(work: Callable[[Any], Result], tasks: Iterable[Any], processes: int) -> Generator[Result, None, None]:
    """Like `map`. The processes inherit `work`, so only tasks and results are pickled. Tasks are drawn as needed."""
    gc.freeze()  # else collections would walk, and in a child copy, all that has been imported
    try:
        yield from _in_order(work, iter(tasks), processes)
    finally:
        gc.unfreeze()


def _in_order(work: Callable[[Any], Result], tasks: Iterator[Any], processes: int) -> Iterator[Result]:
    first = list(islice(tasks, FEW_TASKS + 1))
    can_fork = not multiprocessing.current_process().daemon
    if processes < 2 or len(first) <= FEW_TASKS or not can_fork:
        yield from map(work, chain(first, tasks))
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _begin, (work,))
    waiting: deque[Future[Result]] = deque()
    with stop_signals_blocked():
        waiting.append(pool.submit(_run, first.pop(0)))  # this starts them all
    children = list(pool._processes.values())
    try:
        for task in chain(first, tasks):
            waiting.append(pool.submit(_run, task))
            if len(waiting) >= TASKS_AHEAD * processes:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(wait=not waiting, cancel_futures=True)
        for child in children:
            child.kill()


def _begin(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    end_with_parent()


def _run(task: Any) -> Any:
    return _work(task)

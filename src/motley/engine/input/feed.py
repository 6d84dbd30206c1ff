"""Steps' inputs, prepared ahead in worker processes.

torch's `DataLoader` is not used, because it cannot survive a worker that is killed: it either raises from a signal
handler, in the middle of whatever the rank is doing, or waits for ever for the rest of a message.
"""

import multiprocessing
import pickle
import signal
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle, islice
from multiprocessing.connection import Connection
from time import perf_counter

import numpy as np
import torch

from motley.engine.input.collate import StepInputs
from motley.engine.runtime.world import World
from motley.errors import MotleyError
from motley.lifetime import deaf_children, end_with_parent
from motley.schedule.timeline import DATA

MOST_WORKERS = 8
STEPS_AHEAD = 2  # for each worker

Collate = Callable[[np.ndarray], StepInputs]


class WorkerDied(MotleyError):
    """Mostly because the host ran out of memory."""


class Feed:
    """An iterator that can be looked into. As a context, it ends its workers on the way out."""

    def __init__(self, collate: Collate, batches: Iterable[np.ndarray], world: World, workers: int | None) -> None:
        if workers is None:
            workers = max(min(world.cores - 1, MOST_WORKERS), 0)
        self._collate, self._batches, self._world = collate, iter(batches), world
        self._waited = 0.0
        self._seen: deque[StepInputs] = deque()
        self._ordered: deque[tuple[np.ndarray, Future[StepInputs]]] = deque()
        self.failure: Exception | None = None  # a worker's death, since which the rank prepares its steps itself
        with deaf_children():
            self._workers = [_Worker(collate, world) for _ in range(workers)]
        self._turns = cycle(self._workers)
        self._order(STEPS_AHEAD * workers)

    def __enter__(self) -> "Feed":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.end()
        self._batches = iter(())
        self._ordered.clear()
        self._seen.clear()

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> StepInputs:
        if not self._seen and not self._fetch():
            raise StopIteration
        return self._seen.popleft()

    def _order(self, steps: int) -> None:
        for samples in islice(self._batches, steps):
            self._ordered.append((samples, next(self._turns).prepare(samples)))

    def _fetch(self) -> bool:
        """Adds the next step to those seen. False if there is none."""
        self._world.note(DATA)
        started, before = perf_counter(), len(self._seen)
        if self._ordered:
            self._seen.append(self._received(*self._ordered.popleft()))
            self._order(1)
        else:
            self._seen += (_pinned(self._collate(samples), self._world) for samples in islice(self._batches, 1))
        self._waited += perf_counter() - started
        return len(self._seen) > before

    def _received(self, samples: np.ndarray, ordered: Future[StepInputs]) -> StepInputs:
        try:
            return ordered.result()
        except WorkerDied as death:  # the other ranks are in this step already, and cannot save until it ends
            self.failure = self.failure or death
            return _pinned(self._collate(samples), self._world)

    def waited(self) -> float:
        """Seconds spent waiting for data since this was last asked."""
        waited, self._waited = self._waited, 0.0
        return waited

    def ahead(self, steps: int) -> Iterator[StepInputs]:
        """The steps after the current one, without using them up."""
        for at in range(steps):
            if at < len(self._seen) or self._fetch():
                yield self._seen[at]


class _Worker:
    """A process, and a thread of the rank's that receives its results, through a pipe that its death closes."""

    def __init__(self, collate: Collate, world: World) -> None:
        context = multiprocessing.get_context("fork")
        self._world = world
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(collate, far_end), daemon=True)
        self._process.start()
        far_end.close()
        self._receiver = ThreadPoolExecutor(1, "motley-feed")

    def prepare(self, samples: np.ndarray) -> Future[StepInputs]:
        return self._receiver.submit(self._ask, samples)

    def _ask(self, samples: np.ndarray) -> StepInputs:
        try:
            self._pipe.send(samples)
            result = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(result, Exception):
            raise result
        return _pinned(result, self._world)

    def _death(self) -> WorkerDied:
        self._process.join()
        code = self._process.exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        return WorkerDied(
            f"data.workers: a data worker of rank {self._world.rank} {how}. If memory ran out, use fewer workers"
        )

    def end(self) -> None:
        self._process.kill()
        self._receiver.shutdown(cancel_futures=True)
        self._process.join()
        self._pipe.close()


def _serve(collate: Collate, pipe: Connection) -> None:
    end_with_parent()
    torch.set_num_threads(1)
    while True:
        samples = pipe.recv()
        result: StepInputs | Exception
        try:
            result = collate(samples)
        except MotleyError as error:
            result = MotleyError(str(error))
        except Exception:
            result = RuntimeError(f"a data worker failed:\n{traceback.format_exc()}")
        pipe.send_bytes(pickle.dumps(result, pickle.HIGHEST_PROTOCOL))
        del result


def _pinned(inputs: StepInputs, world: World) -> StepInputs:
    if world.device.type != "cuda":
        return inputs
    torch.cuda.set_device(world.device)  # each thread has its own
    return inputs.pin_memory()

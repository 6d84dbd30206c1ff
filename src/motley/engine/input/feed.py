"""Steps' inputs, prepared ahead in worker processes.

torch's `DataLoader` is not used, because it cannot survive a worker that is killed: it either raises from a signal
handler, in the middle of whatever the rank is doing, or waits for ever for the rest of a message.
"""

import multiprocessing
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
from motley.engine.input.transfer import receive, send
from motley.engine.runtime.world import World
from motley.errors import MotleyError
from motley.lifetime import end_with_parent, stop_signals_blocked
from motley.schedule.timeline import DATA

MOST_WORKERS = 8
STEPS_AHEAD = 2  # for each worker

Collate = Callable[[np.ndarray], StepInputs]


class WorkerDied(MotleyError):
    """A data worker's process has ended, mostly because the host ran out of memory."""


class Feed:
    """A rank's data loader: an iterator over steps' inputs, which can also look ahead.

    Without workers, the rank prepares each step itself. As a context, it ends its workers on the way out.
    """

    def __init__(self, collate: Collate, batches: Iterable[np.ndarray], world: World, workers: int | None) -> None:
        """`batches` gives the numbers of each step's samples."""
        if workers is None:
            workers = max(min(world.cores - 1, MOST_WORKERS), 0)
        self._collate = collate
        self._batches = iter(batches)
        self._world = world
        self._waited = 0.0
        self._pending: deque[tuple[np.ndarray, Future[StepInputs]]] = deque()  # with the workers, and their samples
        self._ready: deque[StepInputs] = deque()  # fetched, but not yet used
        self.failure: Exception | None = None  # a worker's death, since which the rank prepares its steps itself
        with stop_signals_blocked():
            self._workers = [_Worker(collate, world) for _ in range(workers)]
        self._round_robin = cycle(self._workers)
        self._submit(STEPS_AHEAD * workers)

    def __enter__(self) -> "Feed":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.end()
        self._batches = iter(())
        self._pending.clear()
        self._ready.clear()

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> StepInputs:
        if not self._ready and not self._fetch():
            raise StopIteration
        return self._ready.popleft()

    def ahead(self, steps: int) -> Iterator[StepInputs]:
        """Up to so many steps after the current one, without using them up."""
        for position in range(steps):
            if position < len(self._ready) or self._fetch():
                yield self._ready[position]

    def waited(self) -> float:
        """Seconds spent waiting for data since this was last asked."""
        waited = self._waited
        self._waited = 0.0
        return waited

    def _submit(self, steps: int) -> None:
        """Hands so many more steps to the workers, in turn."""
        for samples in islice(self._batches, steps):
            worker = next(self._round_robin)
            self._pending.append((samples, worker.prepare(samples)))

    def _fetch(self) -> bool:
        """Adds the next step to those that are ready. False if there is none."""
        self._world.note(DATA)
        started = perf_counter()
        inputs = self._next_inputs()
        self._waited += perf_counter() - started
        if inputs is None:
            return False
        self._ready.append(inputs)
        return True

    def _next_inputs(self) -> StepInputs | None:
        if not self._pending:
            samples = next(self._batches, None)
            return None if samples is None else self._prepare_here(samples)
        samples, future = self._pending.popleft()
        try:
            inputs = future.result()
        except WorkerDied as death:  # the other ranks are in this step already, and cannot save until it ends
            self.failure = self.failure or death
            inputs = self._prepare_here(samples)
        self._submit(1)
        return inputs

    def _prepare_here(self, samples: np.ndarray) -> StepInputs:
        return _pinned(self._collate(samples), self._world)


class _Worker:
    """A worker process, and the thread of the rank's that talks to it. Its death closes their pipe, so none hangs."""

    def __init__(self, collate: Collate, world: World) -> None:
        context = multiprocessing.get_context("fork")
        self._world = world
        self._pipe, workers_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(collate, workers_end), daemon=True)
        self._process.start()
        workers_end.close()
        self._receiver = ThreadPoolExecutor(max_workers=1, thread_name_prefix="motley-feed")

    def prepare(self, samples: np.ndarray) -> Future[StepInputs]:
        return self._receiver.submit(self._ask, samples)

    def _ask(self, samples: np.ndarray) -> StepInputs:
        try:
            self._pipe.send(samples)
            result = receive(self._pipe)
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
    """A worker process's loop. It answers each step's sample numbers with that step's inputs, or with an error."""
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
        send(pipe, result)
        del result  # or it would stay in memory while the next step is prepared


def _pinned(inputs: StepInputs, world: World) -> StepInputs:
    if world.device.type != "cuda":
        return inputs
    torch.cuda.set_device(world.device)  # each thread has a current device of its own
    return inputs.pin_memory()

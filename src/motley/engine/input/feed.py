"""Steps' inputs, prepared ahead in worker processes.

torch's `DataLoader` is not used, because it cannot survive a worker that is killed: it either raises from a signal
handler, in the middle of whatever the rank is doing, or waits for ever for the rest of a message.
"""

import multiprocessing
import signal
import traceback
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice
from multiprocessing.connection import Connection
from time import perf_counter

import numpy as np
import torch

from motley.data.index.reader import Index
from motley.data.media.modality import VIDEO
from motley.engine.input.collate import Collator, StepInputs
from motley.engine.input.items import Failures
from motley.engine.input.transfer import receive, send
from motley.engine.runtime.world import World
from motley.errors import MotleyError
from motley.lifetime import end_with_parent, stop_signals_blocked
from motley.schedule.timeline import DATA

MOST_WORKERS = 8
MOST_VIDEO_WORKERS = 16  # decoding a step's clips can take ten times as long as training on them
STEPS_AHEAD = 2  # for each worker


class WorkerDied(MotleyError):
    """A data worker's process has ended, mostly because the host ran out of memory."""


@dataclass
class _Step:
    """One of the steps to come."""

    number: int  # counted from the feed's first
    drawn: np.ndarray  # its samples' numbers in the index
    inputs: Future[StepInputs] | None = None  # None until a worker or the rank itself has taken it on

    def finished(self) -> StepInputs | None:
        """Its inputs, if they are there by now."""
        if self.inputs is None or not self.inputs.done() or self.inputs.exception():
            return None
        return self.inputs.result()


class Feed:
    """A rank's data loader: an iterator over steps' inputs, which can also look ahead.

    Without workers, the rank prepares each step itself. As a context, it ends its workers on the way out.
    """

    def __init__(self, collate: Collator, batches: Iterable[np.ndarray], world: World, workers: int | None) -> None:
        """`batches` gives the numbers of each step's samples."""
        if workers is None:
            workers = _default_workers(world.cores, collate.index)
        self._collate = collate
        self._batches = enumerate(batches)
        self._world = world
        self._waited = 0.0
        self._steps: deque[_Step] = deque()
        self._left_out: dict[int, Failures] = {}  # by step
        self.failure: Exception | None = None  # a worker's death, since which the rank prepares its steps itself
        with stop_signals_blocked():
            self._workers = [_Worker(collate, world) for _ in range(workers)]
        self._round_robin = cycle(self._workers)
        self._draw(STEPS_AHEAD * workers)

    def __enter__(self) -> "Feed":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.end()
        self._batches = enumerate(())
        self._steps.clear()

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> StepInputs:
        inputs = next(self.ahead(1), None)
        if inputs is None:
            raise StopIteration
        self._left_out.pop(self._steps.popleft().number, None)
        self._draw(STEPS_AHEAD * len(self._workers))
        return inputs

    def ahead(self, steps: int) -> Iterator[StepInputs]:
        """Up to so many steps after the current one, without using them up."""
        for position in range(steps):
            if inputs := self._awaited(position):
                yield inputs.result()

    def failures_ahead(self) -> dict[int, Failures]:
        """By step, the samples that this rank has failed to decode so far. It waits to know those of the next step."""
        self._awaited(0)
        prepared = {step.number: step.finished() for step in self._steps}
        return {number: inputs.failures for number, inputs in prepared.items() if inputs and inputs.failures}

    def leave_out(self, failures: Mapping[int, Failures]) -> list[StepInputs]:
        """Has these steps prepared anew without these samples. Returns the inputs that will now never be used."""
        for number, samples in failures.items():
            self._left_out[number] = self._left_out.get(number, {}) | samples
        outdated = []
        for position, step in enumerate(self._steps):
            if step.number not in failures:
                continue
            if inputs := step.finished():
                outdated.append(inputs)
            if step.inputs:
                step.inputs.cancel()
            step.inputs = self._given_to_a_worker(step) if position else None  # the next step cannot queue
        return outdated

    def waited(self) -> float:
        """Seconds spent waiting for data since this was last asked."""
        waited = self._waited
        self._waited = 0.0
        return waited

    def _draw(self, steps: int) -> None:
        """Until so many are to come."""
        for number, drawn in islice(self._batches, max(steps - len(self._steps), 0)):
            step = _Step(number, drawn)
            step.inputs = self._given_to_a_worker(step)
            self._steps.append(step)

    def _given_to_a_worker(self, step: _Step) -> Future[StepInputs] | None:
        if not self._workers:
            return None
        return next(self._round_robin).prepare(step.drawn, self._left_out.get(step.number, {}))

    def _awaited(self, position: int) -> Future[StepInputs] | None:
        """A step to come, once it is prepared or has failed. None if there is no such step."""
        self._draw(position + 1)
        if position >= len(self._steps):
            return None
        step = self._steps[position]
        self._world.note(DATA)
        started = perf_counter()
        error = step.inputs.exception() if step.inputs else None
        if isinstance(error, WorkerDied):  # the other ranks cannot save until this one has run its step
            self.failure = self.failure or error
            step.inputs = None
        step.inputs = step.inputs or self._prepared_here(step)
        self._waited += perf_counter() - started
        return step.inputs

    def _prepared_here(self, step: _Step) -> Future[StepInputs]:
        """An error is kept, as a worker's is, so that it does not cost the step before."""
        inputs: Future[StepInputs] = Future()
        try:
            inputs.set_result(_pinned(self._collate(step.drawn, self._left_out.get(step.number, {})), self._world))
        except Exception as error:
            inputs.set_exception(error)
        return inputs


def _default_workers(cores: int, index: Index) -> int:
    """The rank keeps a core for itself. Each worker costs the memory of the steps that it has prepared."""
    most = MOST_VIDEO_WORKERS if index.count(VIDEO) else MOST_WORKERS
    return max(min(cores - 1, most), 0)


class _Worker:
    """A worker process, and the thread of the rank's that talks to it. Its death closes their pipe, so none hangs."""

    def __init__(self, collate: Collator, world: World) -> None:
        context = multiprocessing.get_context("fork")
        self._world = world
        self._pipe, workers_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(collate, workers_end), daemon=True)
        self._process.start()
        workers_end.close()
        self._receiver = ThreadPoolExecutor(max_workers=1, thread_name_prefix="motley-feed")

    def prepare(self, drawn: np.ndarray, left_out: Failures) -> Future[StepInputs]:
        return self._receiver.submit(self._ask, drawn, left_out)

    def _ask(self, drawn: np.ndarray, left_out: Failures) -> StepInputs:
        try:
            self._pipe.send((drawn, left_out))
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


def _serve(collate: Collator, pipe: Connection) -> None:
    """A worker process's loop. It answers each step's sample numbers with that step's inputs, or with an error."""
    end_with_parent()
    torch.set_num_threads(1)
    while True:
        drawn, left_out = pipe.recv()
        result: StepInputs | Exception
        try:
            result = collate(drawn, left_out)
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

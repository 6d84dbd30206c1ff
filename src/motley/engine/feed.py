"""Steps' inputs, prepared ahead in worker processes."""

import multiprocessing
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from time import perf_counter

import numpy as np
from torch.utils.data import DataLoader, Dataset

from motley.engine.collate import StepInputs
from motley.engine.world import World
from motley.lifetime import deaf_children, end_with_parent
from motley.schedule.timeline import DATA

MOST_WORKERS = 8


class _Steps(Dataset[StepInputs]):
    def __init__(self, collate: Callable[[np.ndarray], StepInputs]) -> None:
        self.collate = collate

    def __getitem__(self, samples: np.ndarray) -> StepInputs:
        return self.collate(samples)


def _unchanged(inputs: StepInputs) -> StepInputs:
    return inputs


class Feed:
    """An iterator that can be looked into. As a context, it ends its workers on the way out."""

    def __init__(
        self,
        collate: Callable[[np.ndarray], StepInputs],
        batches: Iterable[np.ndarray],
        world: World,
        workers: int | None,
    ) -> None:
        workers = max(min(world.cores - 1, MOST_WORKERS), 0) if workers is None else workers
        forks = workers and "fork" in multiprocessing.get_all_start_methods()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of more workers than cores
            loader = DataLoader(
                _Steps(collate),
                batch_size=None,
                sampler=batches,
                collate_fn=_unchanged,  # type: ignore[arg-type]
                num_workers=workers,
                pin_memory=world.device.type == "cuda",
                multiprocessing_context="fork" if forks else None,
                worker_init_fn=end_with_parent,
            )
            with deaf_children():
                self._loader: Iterator[StepInputs] = iter(loader)
        self._note, self._waited = world.note, 0.0
        self._seen: deque[StepInputs] = deque()

    def __enter__(self) -> "Feed":
        return self

    def __exit__(self, *_: object) -> None:
        getattr(self._loader, "_shutdown_workers", lambda: None)()  # a traceback may hold the loader for long
        for worker in getattr(self._loader, "_workers", ()):
            worker.kill()  # one that is stuck would not hear the loader's SIGTERM
        self._loader = iter(())
        self._seen.clear()

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> StepInputs:
        if not self._seen and not self._fetch():
            raise StopIteration
        return self._seen.popleft()

    def _fetch(self) -> bool:
        self._note(DATA)
        started, before = perf_counter(), len(self._seen)
        self._seen += islice(self._loader, 1)
        self._waited += perf_counter() - started
        return len(self._seen) > before

    def waited(self) -> float:
        """Seconds spent waiting for data since this was last asked."""
        waited, self._waited = self._waited, 0.0
        return waited

    def ahead(self, steps: int) -> Iterator[StepInputs]:
        """The steps after the current one, without using them up."""
        for at in range(steps):
            if at < len(self._seen) or self._fetch():
                yield self._seen[at]

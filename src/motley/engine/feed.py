"""Steps' inputs, prepared ahead in worker processes."""

import multiprocessing
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np
from torch.utils.data import DataLoader, Dataset

from motley.engine.collate import StepInputs
from motley.engine.world import World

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
            )
            self._loader: Iterator[StepInputs] = iter(loader)
        self._seen: deque[StepInputs] = deque()

    def __enter__(self) -> "Feed":
        return self

    def __exit__(self, *_: object) -> None:
        self._loader = iter(())  # the loader's iterator stops its workers when it is dropped
        self._seen.clear()

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> StepInputs:
        return self._seen.popleft() if self._seen else next(self._loader)

    def ahead(self, steps: int) -> Iterator[StepInputs]:
        """The steps after the current one, without using them up."""
        for at in range(steps):
            self._seen += islice(self._loader, at == len(self._seen))
            if at < len(self._seen):
                yield self._seen[at]

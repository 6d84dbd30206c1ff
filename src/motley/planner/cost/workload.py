"""The sizes of a run's steps: a few in full, and the extremes of many."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from motley.data.order import Order
from motley.schedule.sizes import Sizes

SIMULATED = (4, 2**11)  # the most steps, and no more once they hold so many samples
COUNTED = (1000, 2**20)


@dataclass(frozen=True)
class Workload:
    steps: tuple[Sizes, ...]  # the first ones
    totals: np.ndarray  # the tokens of each of many steps
    longest: int  # of the run's samples

    @staticmethod
    def of(order: Order, sizes_of: Callable[[np.ndarray], Sizes], steps: int | None) -> "Workload":
        batches, whole_run = list[range](), True
        for batch in islice(order.batches(), None if steps is None else max(steps, 1)):
            if not (whole_run := len(batches) < COUNTED[0] and batch.start < COUNTED[1]):
                break
            batches.append(batch)
        batches = batches or [range(1)]
        samples, starts = order.samples(range(batches[-1].stop)), [batch.start for batch in batches]
        first = [batch for batch in batches[: SIMULATED[0]] if batch.start < SIMULATED[1]]
        tokens = order.tokens[samples].astype(np.int64)
        return Workload(
            steps=tuple(sizes_of(samples[batch.start : batch.stop]) for batch in first),
            totals=np.add.reduceat(tokens, starts),
            longest=int((tokens if whole_run else order.tokens).max()),
        )

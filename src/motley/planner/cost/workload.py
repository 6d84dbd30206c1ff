"""The sizes of a run's steps: the first few in full, and the token counts of many."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from motley.data.order import Order
from motley.schedule.sizes import Sizes

# Steps are taken up to a number of them, and no more once they hold a number of samples.
SIMULATED_STEPS = 4
SIMULATED_SAMPLES = 2**11
COUNTED_STEPS = 1000
COUNTED_SAMPLES = 2**20


@dataclass(frozen=True)
class Workload:
    steps: tuple[Sizes, ...]  # the first ones, which are simulated
    step_tokens: np.ndarray  # of each counted step, from which the fullest pack follows
    longest: int  # the tokens of the run's longest sample

    @staticmethod
    def of(order: Order, sizes_of: Callable[[np.ndarray], Sizes], steps: int | None) -> "Workload":
        """The workload of a run of so many `steps`, or else of all that `order` gives."""
        batches: list[range] = []
        counted_all = True
        for batch in islice(order.batches(), None if steps is None else max(steps, 1)):
            if len(batches) >= COUNTED_STEPS or batch.start >= COUNTED_SAMPLES:
                counted_all = False
                break
            batches.append(batch)
        batches = batches or [range(1)]

        samples = order.samples(range(batches[-1].stop))
        tokens = order.tokens[samples].astype(np.int64)
        simulated = [batch for batch in batches[:SIMULATED_STEPS] if batch.start < SIMULATED_SAMPLES]
        return Workload(
            steps=tuple(sizes_of(samples[batch.start : batch.stop]) for batch in simulated),
            step_tokens=np.add.reduceat(tokens, [batch.start for batch in batches]),
            longest=int(tokens.max() if counted_all else order.tokens.max()),
        )

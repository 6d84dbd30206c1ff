"""Which samples make which step: a pure function of the seed, the index and the count of samples trained on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

from motley.recipe import Recipe
from motley.recipe.schema import DEFAULT_BATCH_SIZE

ROUNDS = 6


def _mix(values: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each value (the finaliser of SplitMix64)."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))


def permuted(places: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where each place goes in the permutation of `range(size)` that its key picks. No table of `size` is made.

    A Feistel network permutes the next larger power of four; what lands outside goes through it again.
    """
    half = np.uint64(max(((size - 1).bit_length() + 1) // 2, 1))
    mask = (np.uint64(1) << half) - np.uint64(1)
    values, outside = places.astype(np.uint64), np.ones(len(places), dtype=bool)
    while outside.any():
        left, right, key = values[outside] >> half, values[outside] & mask, keys[outside]
        for _ in range(ROUNDS):
            key = _mix(key + np.uint64(0x9E3779B97F4A7C15))
            left, right = right, left ^ (_mix(right ^ key) & mask)
        values[outside] = left << half | right
        outside = values >= size
    return values.astype(np.int64)


@dataclass(frozen=True)
class Order:
    """Epoch follows epoch as one stream of samples, which batches cut without regard to their ends."""

    tokens: np.ndarray  # of each sample
    seed: int | None  # None keeps the files' order
    batch_size: int | None
    batch_tokens: int | None = None
    limit: int | None = None  # samples in the whole stream

    @staticmethod
    def of(recipe: Recipe, tokens: np.ndarray) -> "Order":
        train = recipe.train
        size = None if train.batch_tokens else train.batch_size or DEFAULT_BATCH_SIZE
        epochs = 1 if train.epochs is None else train.epochs
        limit = None if train.steps is not None else math.ceil(round(epochs * len(tokens), 6))
        return Order(tokens, train.seed if recipe.data.shuffle else None, size, train.batch_tokens, limit)

    def samples(self, stretch: range) -> np.ndarray:
        """The numbers of the samples in this stretch of the stream."""
        epochs, places = np.divmod(np.arange(stretch.start, stretch.stop), len(self.tokens))
        if self.seed is None:
            return places
        seed = _mix(np.array([self.seed % 2**64], dtype=np.uint64))
        return permuted(places, len(self.tokens), _mix(seed + epochs.astype(np.uint64)))

    def batches(self, start: int = 0) -> Iterator[range]:
        """The stretch of each step, after `start` samples have been trained on."""
        while self.limit is None or start < self.limit:
            stop = start + (self.batch_size or self._fitting(start))
            yield range(start, stop if self.limit is None else min(stop, self.limit))
            start = stop

    def _fitting(self, start: int) -> int:
        """As many samples as fit in `batch_tokens`, and at least one."""
        for doubling in count(6):
            totals = self.tokens[self.samples(range(start, start + 2**doubling))].cumsum(dtype=np.int64)
            if (fitting := int(np.searchsorted(totals, self.batch_tokens or 0, side="right"))) < len(totals):
                break
        return max(fitting, 1)

"""Which samples make which step: a pure function of the seed, the index and the count of samples trained on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from motley.recipe import Recipe
from motley.recipe.schema import DEFAULT_BATCH_SIZE

FEISTEL_ROUNDS = 6
FINEST_SHARE = 2**30  # the largest denominator of a data set's share
Mixture = tuple[tuple[int, float], ...]  # each data set's count of samples, and its weight


def _mix(values: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each value (the finaliser of SplitMix64)."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))


def permuted(places: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where each place goes in the permutation of `range(size)` that its key picks. No table of `size` is made.

    A Feistel network permutes the next larger power of four; what lands outside goes through it again.
    """
    half_bits = np.uint64(max(((size - 1).bit_length() + 1) // 2, 1))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    values = places.astype(np.uint64)
    outside = np.ones(len(places), dtype=bool)
    while outside.any():
        left = values[outside] >> half_bits
        right = values[outside] & mask
        key = keys[outside]
        for _ in range(FEISTEL_ROUNDS):
            key = _mix(key + np.uint64(0x9E3779B97F4A7C15))
            left, right = right, left ^ (_mix(right ^ key) & mask)
        values[outside] = left << half_bits | right
        outside = values >= size
    return values.astype(np.int64)


def _rounded(counts: np.ndarray, share: Fraction) -> np.ndarray:
    """`counts × share` to the nearest integer, exactly."""
    whole, rest = np.divmod(counts, share.denominator)
    return whole * share.numerator + (rest * share.numerator + share.denominator // 2) // share.denominator


@dataclass(frozen=True)
class Order:
    """Epoch follows epoch as one stream of samples, which batches cut without regard to their ends."""

    tokens: np.ndarray  # of each sample
    seed: int | None  # None keeps the files' order
    batch_size: int | None
    batch_tokens: int | None = None
    limit: int | None = None  # samples in the whole stream
    mixture: Mixture = ()  # empty for one data set

    @staticmethod
    def of(recipe: Recipe, tokens: np.ndarray, mixture: Mixture = ()) -> "Order":
        train = recipe.train
        batch_size = None if train.batch_tokens else (train.batch_size or DEFAULT_BATCH_SIZE)
        epochs = 1 if train.epochs is None else train.epochs
        return Order(
            tokens,
            seed=train.seed if recipe.data.shuffle else None,
            batch_size=batch_size,
            batch_tokens=train.batch_tokens,
            limit=None if train.steps is not None else math.ceil(round(epochs * len(tokens), 6)),
            mixture=mixture,
        )

    def samples(self, stretch: range) -> np.ndarray:
        """The numbers of the samples in this stretch of the stream.

        Each data set takes its share of the places that the sets before it have left, evenly spread.
        """
        sets = self.mixture or ((len(self.tokens), 1.0),)
        samples = np.empty(len(stretch), dtype=np.int64)
        unfilled = np.arange(len(stretch))  # entries of `samples`
        places = np.arange(stretch.start, stretch.stop)  # of those, in the stream less the earlier sets' samples
        first_sample = 0
        for set_number, (size, weight) in enumerate(sets):
            remaining_weight = sum(other for _, other in sets[set_number:])
            share = Fraction(weight / remaining_weight).limit_denominator(FINEST_SHARE)
            drawn_before = _rounded(places, share)
            taken = _rounded(places + 1, share) > drawn_before
            samples[unfilled[taken]] = first_sample + self._within_set(drawn_before[taken], size, set_number)
            places = (places - drawn_before)[~taken]
            unfilled = unfilled[~taken]
            first_sample += size
        return samples

    def _within_set(self, draws: np.ndarray, size: int, set_number: int) -> np.ndarray:
        """The samples that a data set gives at these of its draws. Each set goes through epochs of its own."""
        epochs, places = np.divmod(draws, size)
        if self.seed is None:
            return places
        seed = _mix(np.array([(self.seed + (set_number << 40)) % 2**64], dtype=np.uint64))
        return permuted(places, size, _mix(seed + epochs.astype(np.uint64)))

    def batches(self, start: int = 0) -> Iterator[range]:
        """The stretch of each step, after `start` samples have been trained on."""
        while self.limit is None or start < self.limit:
            stop = start + (self.batch_size or self._fitting(start))
            yield range(start, stop if self.limit is None else min(stop, self.limit))
            start = stop

    def _fitting(self, start: int) -> int:
        """How many samples fit in `batch_tokens`, but at least one."""
        lookahead = 64
        while True:
            totals = self.tokens[self.samples(range(start, start + lookahead))].cumsum(dtype=np.int64)
            fitting = int(np.searchsorted(totals, self.batch_tokens or 0, side="right"))
            if fitting < lookahead:
                return max(fitting, 1)
            lookahead *= 2

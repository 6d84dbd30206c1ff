"""The sizes of a batch's samples and media. A step is planned from these alone."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Sizes:
    """Counts for each sample and each item of a batch. An item is what an encoder takes as one: see `Piece`."""

    tokens: np.ndarray  # [samples], those that features take included
    supervised: np.ndarray  # [samples], the tokens that have a loss
    item_sample: np.ndarray  # [items], the index of its sample; ascending
    item_encoder: np.ndarray  # [items], the index of its encoder in the recipe
    item_position: np.ndarray  # [items], of its first row in its sample
    item_rows: np.ndarray  # [items], of features, each of which takes one token
    item_medium: np.ndarray | None = None  # [items], which of its sample's media it is of; None if each has its own
    rejected_start: np.ndarray | None = None  # [samples], where a pair's second sequence begins, or else 0

    def item_repeats(self) -> np.ndarray:
        """[items]: in a pair, its rows are needed again so many tokens later; elsewhere 0."""
        if self.rejected_start is None:
            return np.zeros_like(self.item_sample)
        return self.rejected_start[self.item_sample]

    def sequence_lengths(self) -> np.ndarray:
        """[2, samples]: of a pair's two sides, which attend apart. Any other sample is a second side alone."""
        first = np.zeros_like(self.tokens) if self.rejected_start is None else self.rejected_start
        return np.stack([first, self.tokens - first])


def ragged_range(counts: np.ndarray) -> np.ndarray:
    """`arange` of each count, concatenated: `[2, 3]` gives `[0, 1, 0, 1, 2]`."""
    starts = np.cumsum(counts) - counts
    return np.arange(counts.sum()) - np.repeat(starts, counts)

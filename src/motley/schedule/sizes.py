"""All that a plan knows about a batch."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Sizes:
    """Counts for each sample, and for each item. An item is one piece of media as one encoder sees it."""

    tokens: np.ndarray  # [samples], feature rows included
    supervised: np.ndarray  # [samples]
    item_sample: np.ndarray  # [items], ascending
    item_encoder: np.ndarray  # [items], the encoder's place in the recipe
    item_position: np.ndarray  # [items], of its first row in its sample
    item_rows: np.ndarray  # [items]


def ragged_range(counts: np.ndarray) -> np.ndarray:
    """`[2, 3]` gives `[0, 1, 0, 1, 2]`."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)

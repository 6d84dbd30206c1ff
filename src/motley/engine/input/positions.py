"""Rotary positions on three axes (time, row, column), as the Qwen-VL models have them."""

import math
from collections.abc import Sequence

import numpy as np

from motley.data.sample import Item


def three_axis_positions(length: int, items: Sequence[Item]) -> np.ndarray:
    """[tokens, 3] for one sample.

    Text counts up on all axes alike. A run of features lays its grid out from where the text has got to, and the text
    after it goes on behind the largest position so far.
    """
    positions = np.empty((length, 3), dtype=np.int64)
    done = 0  # tokens
    following = 0  # the position that the next token of text would get
    origin = 0  # of the present run
    for number, item in enumerate(items):
        continues_run = number > 0 and item.position == done and item.medium == items[number - 1].medium
        if not continues_run:
            origin = following + item.position - done
            positions[done : item.position] = np.arange(following, origin)[:, None]
        done = item.position + item.rows
        positions[item.position : done] = origin + _grid(item)
        following = max(following, int(positions[item.position : done].max()) + 1)
    positions[done:] = np.arange(following, following + length - done)[:, None]
    return positions


def _grid(item: Item) -> np.ndarray:
    """[rows, 3]: each feature's time, row and column."""
    merge = math.isqrt(math.prod(item.patches) // item.rows)
    row, column = np.divmod(np.arange(item.rows), item.patches[1] // merge)
    return np.stack([np.full_like(row, item.time), row, column], axis=1)

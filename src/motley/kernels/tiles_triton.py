# mypy: disable-error-code="no-untyped-def"
"""What the matmuls for Hopper share: the size and order of their tiles.

A program stays on its multiprocessor and takes one tile after another, so that the copy engine fetches the next
tile's operands while the last is stored. A list of tiles of rows holds their count; then for each its expert, its
first row, and the expert's rows from there on.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS, COLUMNS, STEP = tl.constexpr(128), tl.constexpr(256), tl.constexpr(64)  # of a tile
HALF, QUARTER = tl.constexpr(128), tl.constexpr(64)  # of its columns
BAND = tl.constexpr(16)  # tiles of rows that are worked on together, while their weights are in the cache
LOG2_E = tl.constexpr(math.log2(math.e))
PLAIN: dict[str, Any] = {"num_warps": 8, "num_stages": 4}


@triton.jit
def enlist(tiles, at, expert, row, left):
    tl.store(tiles + 3 * at + 1, expert)
    tl.store(tiles + 3 * at + 2, row)
    tl.store(tiles + 3 * at + 3, left)


@triton.jit
def place(number, tiles, count, rows, ACROSS: tl.constexpr):
    """What the list says of a tile, and which it is across. Without a list, all rows are one expert's."""
    first, inside = number // (BAND * ACROSS) * BAND, number % (BAND * ACROSS)
    height = tl.minimum(count - first, BAND)
    down = first + inside % height
    if tiles is None:
        expert, row, left = 0, down * ROWS, rows - down * ROWS
    else:
        entry = tiles + 3 * down
        expert, row, left = tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    return expert, row, left, inside // height


@triton.jit
def halves(tile):
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


def box(*sides: Any) -> list[int]:
    return [int(getattr(side, "value", side)) for side in sides]


def programs(like: Tensor) -> tuple[int]:
    return (torch.cuda.get_device_properties(like.device).multi_processor_count,)

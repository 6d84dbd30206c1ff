# mypy: disable-error-code="no-untyped-def"
"""What the matmuls for Hopper share: the size and order of their tiles.

They are persistent, as in Triton's tutorial of that name. One program stays on each multiprocessor and takes one tile
after another, so that TMA fetches the next tile's operands while the last is stored. A matmul is [M, K] @ [K, N].

A matmul that covers only some rows, or has an expert's weight for each run of rows, takes a *tile list* of int32. The
list holds the number of row tiles, and then three values for each: its expert, its first row, and the number of that
expert's rows from there on.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from motley.kernels.multiprocessors import persistent_programs

BLOCK_M = tl.constexpr(128)
BLOCK_N = tl.constexpr(256)
BLOCK_K = tl.constexpr(64)
HALF_N = tl.constexpr(128)  # a tile is stored in halves or quarters, which take less shared memory
QUARTER_N = tl.constexpr(64)
GROUP_M = tl.constexpr(16)  # row tiles that are worked on together, while their weights are in the L2 cache
LOG2_E = tl.constexpr(math.log2(math.e))
MATMUL_CONFIG: dict[str, Any] = {"num_warps": 8, "num_stages": 4}


def tile_list_size(row_tiles: int) -> int:
    return 1 + 3 * row_tiles


@triton.jit
def write_tile_entry(tile_list_ptr, index, expert, start_m, rows_left):
    tl.store(tile_list_ptr + 3 * index + 1, expert)
    tl.store(tile_list_ptr + 3 * index + 2, start_m)
    tl.store(tile_list_ptr + 3 * index + 3, rows_left)


@triton.jit
def count_row_tiles(tile_list_ptr, M):
    return tl.cdiv(M, BLOCK_M) if tile_list_ptr is None else tl.load(tile_list_ptr)


@triton.jit
def locate_tile(tile_id, tile_list_ptr, num_pid_m, M, NUM_PID_N: tl.constexpr):
    """Returns a tile's three values in the list, and its index along N. Without a list, expert 0 has all M rows."""
    first_pid_m = tile_id // (GROUP_M * NUM_PID_N) * GROUP_M
    id_in_group = tile_id % (GROUP_M * NUM_PID_N)
    group_size_m = tl.minimum(num_pid_m - first_pid_m, GROUP_M)
    pid_m = first_pid_m + id_in_group % group_size_m
    if tile_list_ptr is None:
        expert = 0
        start_m = pid_m * BLOCK_M
        rows_left = M - start_m
    else:
        entry_ptr = tile_list_ptr + 3 * pid_m
        expert = tl.load(entry_ptr + 1)
        start_m = tl.load(entry_ptr + 2)
        rows_left = tl.load(entry_ptr + 3)
    pid_n = id_in_group // group_size_m
    return expert, start_m, rows_left, pid_n


@triton.jit
def split_columns(tile):
    """Returns the left and the right half of a tile."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def split_quarters(tile):
    left, right = split_columns(tile)
    return split_columns(left) + split_columns(right)


def block_shape(*sizes: Any) -> list[int]:
    """A descriptor's block shape, from integers and `tl.constexpr`s."""
    return [size.value if isinstance(size, tl.constexpr) else size for size in sizes]


def persistent_grid(tensor: Tensor) -> tuple[int]:
    return (persistent_programs(tensor.device),)

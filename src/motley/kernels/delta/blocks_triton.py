# mypy: disable-error-code="no-untyped-def"
"""Matrices that the delta rule's kernels read and write in blocks: through TMA on Hopper, and else through pointers.

Triton's own stand-in for TMA reads one element at a time. Either way, a block may reach into the next document, and
has zeros past the matrix's end. `_blocks` marks such an argument.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from motley.kernels.documents import TILE_TOKENS
from motley.kernels.triton_operator import on_hopper


def by_token(x: Tensor, columns: int | None = None) -> Any:
    """[tokens, heads, channels] as a matrix. A block has a chunk's tokens, and a head's channels or so many."""
    return _blocks(x.flatten(1), TILE_TOKENS, columns or x.shape[2])


def by_slot(x: Tensor, rows: int | None = None) -> Any:
    """[tiles, heads, rows, columns] as one matrix on top of the other. A block is one of them, or so many rows."""
    return _blocks(x.flatten(0, 2), rows or x.shape[2], x.shape[3])


def _blocks(matrix: Tensor, block_rows: int, block_columns: int) -> Any:
    if on_hopper():
        return TensorDescriptor.from_tensor(matrix, [block_rows, block_columns])
    rows, width = matrix.shape
    return matrix, rows, tl.constexpr(width), tl.constexpr(block_rows), tl.constexpr(block_columns)


@triton.jit
def _pointers(blocks, row, column):
    """And their mask."""
    ptr, rows = blocks[:2]
    index = tl.arange(0, blocks[3])[:, None]
    ptrs = ptr + (row.to(tl.int64) * blocks[2] + column) + (index * blocks[2] + tl.arange(0, blocks[4])[None, :])
    return ptrs, index < rows - row


@triton.jit
def load_block(blocks, row, column=0):
    if isinstance(blocks, tl.tensor_descriptor):
        block = blocks.load([row, column])
    else:
        ptrs, mask = _pointers(blocks, row, column)
        block = tl.load(ptrs, mask=mask, other=0.0)
    return block


@triton.jit
def store_block(blocks, row, block):
    if isinstance(blocks, tl.tensor_descriptor):
        blocks.store([row, 0], block)
    else:
        ptrs, _ = _pointers(blocks, row, 0)
        tl.store(ptrs, block)

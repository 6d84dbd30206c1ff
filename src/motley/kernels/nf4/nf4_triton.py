# mypy: disable-error-code="no-untyped-def"
"""Dequantizes nf4 in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 64  # values with one scale
BLOCKS_PER_PROGRAM = 64


@triton.jit
def _dequantize_kernel(
    words_ptr, levels_ptr, out_ptr, total_blocks, ROW_BLOCKS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
):
    """It reads words of 16 bits: four codes, or a scale. A thread turns two words into one store of 8 values.

    The table of levels lies in one line of the cache, so a warp's look-ups take a single access.
    """
    BLOCK_WORDS: tl.constexpr = BLOCK // 4
    eighths = tl.program_id(0) * (BLOCKS * 8) + tl.arange(0, BLOCKS * 8)  # of blocks
    blocks = eighths // 8
    is_real = blocks < total_blocks
    row_ptrs = words_ptr + (blocks // ROW_BLOCKS).to(tl.int64) * (ROW_BLOCKS * (BLOCK_WORDS + 1))
    in_row = blocks % ROW_BLOCKS
    code_ptrs = row_ptrs + in_row * BLOCK_WORDS + eighths % 8 * 2
    low = tl.load(code_ptrs, mask=is_real, other=0).to(tl.int32) & 0xFFFF
    high = tl.load(code_ptrs + 1, mask=is_real, other=0).to(tl.int32) << 16
    scale_bits = tl.load(row_ptrs + ROW_BLOCKS * BLOCK_WORDS + in_row, mask=is_real, other=0).to(tl.int32) << 16
    scales = scale_bits.to(tl.float32, bitcast=True)

    codes = low | high
    # The first code of a byte is in its high half. Each `join` adds a last axis, so the innermost pairs are 4 apart.
    even = tl.join(_pair(codes, 4, levels_ptr), _pair(codes, 12, levels_ptr))
    odd = tl.join(_pair(codes, 0, levels_ptr), _pair(codes, 8, levels_ptr))
    values = tl.join(even, odd).reshape(BLOCKS * 8, 8) * scales[:, None]
    offsets = eighths.to(tl.int64)[:, None] * 8 + tl.arange(0, 8)[None, :]
    tl.store(out_ptr + offsets, values.to(tl.bfloat16).to(out_ptr.dtype.element_ty), mask=is_real[:, None])


@triton.jit
def _pair(codes, SHIFT: tl.constexpr, levels_ptr):
    """The level of the code at this bit, and that of the code four values on."""
    first = tl.load(levels_ptr + (codes >> SHIFT & 15))
    second = tl.load(levels_ptr + (codes >> SHIFT + 16 & 15))
    return tl.join(first, second)


def dequantize(packed: Tensor, levels: Tensor, inputs: int, dtype: torch.dtype) -> Tensor:
    values = packed.new_empty((len(packed), inputs), dtype=dtype)
    blocks = values.numel() // BLOCK
    _dequantize_kernel[(triton.cdiv(blocks, BLOCKS_PER_PROGRAM),)](
        packed.view(torch.int16), levels, values, blocks,
        ROW_BLOCKS=inputs // BLOCK, BLOCK=BLOCK, BLOCKS=BLOCKS_PER_PROGRAM,
    )  # fmt: skip
    return values

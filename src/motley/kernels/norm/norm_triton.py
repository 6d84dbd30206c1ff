# mypy: disable-error-code="no-untyped-def"
"""The norm's backward pass. A program takes every so-manyth row, and keeps the weight's gradient in its registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

PROGRAMS = 264
PER_WARP = 256
STAGES = 3


@triton.jit(do_not_specialize=["rows"])
def _backward(
    d_residual, dy, x, weight, dx, shares, eps, rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr
):
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    gain, d_gain = tl.load(weight + column, inside, 0.0).to(tl.float32), tl.zeros((BLOCK,), tl.float32)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=STAGES):
        cells = tl.cast(row, tl.int64) * WIDTH + column
        value, d_out = tl.load(x + cells, inside, 0.0).to(tl.float32), tl.load(dy + cells, inside, 0.0).to(tl.float32)
        passed = tl.load(d_residual + cells, inside, 0.0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(value * value) / WIDTH + eps)
        normed, d_normed = value * inverse, d_out * gain
        d_gain += d_out * normed
        own = (d_normed - normed * (tl.sum(d_normed * normed) / WIDTH)) * inverse
        tl.store(dx + cells, (passed + own).to(dx.dtype.element_ty), inside)
    tl.store(shares + tl.program_id(0) * WIDTH + column, d_gain, inside)


def backward(d_residual: Tensor, dy: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    (rows, width), block = x.shape, triton.next_power_of_2(x.shape[1])
    dx, shares = torch.empty_like(x), x.new_empty((PROGRAMS, width), dtype=torch.float32)
    warps = min(max(block // PER_WARP, 1), 16)
    _backward[(PROGRAMS,)](d_residual, dy, x, weight, dx, shares, eps, rows, width, block, STAGES, num_warps=warps)
    return dx, shares.sum(0).to(weight.dtype)

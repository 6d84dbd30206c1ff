# mypy: disable-error-code="no-untyped-def"
"""The backward pass of the RMS norm or LayerNorm, fused with the addition of the residual's gradient.

A fixed number of programs stride over the rows. Each sums its part of the weight's gradient in its registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

PROGRAMS = 264
NARROW_PROGRAMS = 1056  # on narrow rows it takes more of them to keep memory busy
NARROW_WIDTH = 1280
ELEMENTS_PER_WARP = 256
STAGES = 3


@triton.jit(do_not_specialize=["rows"])
def _norm_backward_kernel(
    d_residual_ptr, dy_ptr, x_ptr, weight_ptr, dx_ptr, d_weight_partials_ptr, eps, rows,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, IS_LAYER_NORM: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    weight = tl.load(weight_ptr + columns, mask=mask, other=0.0).to(tl.float32)
    d_weight = tl.zeros((BLOCK,), tl.float32)
    d_bias = tl.zeros((BLOCK,), tl.float32)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=STAGES):
        offsets = tl.cast(row, tl.int64) * WIDTH + columns
        x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        dy = tl.load(dy_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        d_residual = tl.load(d_residual_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        d_normed = dy * weight
        if IS_LAYER_NORM:
            x = tl.where(mask, x - tl.sum(x) / WIDTH, 0.0)
            d_normed -= tl.sum(d_normed) / WIDTH
            d_bias += dy
        rstd = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        normed = x * rstd
        d_weight += dy * normed
        dx = (d_normed - normed * (tl.sum(d_normed * normed) / WIDTH)) * rstd
        tl.store(dx_ptr + offsets, (d_residual + dx).to(dx_ptr.dtype.element_ty), mask=mask)
    partial_ptrs = d_weight_partials_ptr + tl.program_id(0) * WIDTH + columns
    tl.store(partial_ptrs, d_weight, mask=mask)
    if IS_LAYER_NORM:
        tl.store(partial_ptrs + tl.num_programs(0) * WIDTH, d_bias, mask=mask)


def backward(
    d_residual: Tensor, dy: Tensor, x: Tensor, weight: Tensor, eps: float, is_layer_norm: bool
) -> tuple[Tensor, Tensor]:
    """Returns the gradient of `x`, and on top of each other those of `weight` and of LayerNorm's bias."""
    rows, width = x.shape
    dx = torch.empty_like(x)
    programs = NARROW_PROGRAMS if width <= NARROW_WIDTH else PROGRAMS
    d_weight_partials = x.new_empty((2 if is_layer_norm else 1, programs, width), dtype=torch.float32)
    block = triton.next_power_of_2(width)
    num_warps = min(max(block // ELEMENTS_PER_WARP, 1), 16)
    _norm_backward_kernel[(programs,)](
        d_residual, dy, x, weight, dx, d_weight_partials, eps, rows,
        WIDTH=width, BLOCK=block, STAGES=STAGES, IS_LAYER_NORM=is_layer_norm, num_warps=num_warps,
    )  # fmt: skip
    return dx, d_weight_partials.sum(1).to(weight.dtype)

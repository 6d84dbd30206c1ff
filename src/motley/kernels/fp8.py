"""A linear layer whose three matmuls take their operands in fp8.

Each tensor is scaled by a power of two. A value's rounding is then the same whatever else its pack or its shard
holds, unless it is so small beside the largest that it falls below fp8's normal range.
"""

from typing import Any

import torch
from torch import Tensor

MULTIPLE = 16  # of every size of such a matmul
VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2


@torch.library.custom_op("motley::to_fp8", mutates_args=())
def _rounded(x: Tensor, unit: Tensor, dtype: torch.dtype, turned: bool) -> tuple[Tensor, Tensor]:
    """`x / unit`; and if `turned`, its transpose too."""
    if x.is_cuda:
        from motley.kernels import fp8_triton  # Triton comes only with torch's GPU builds

        return fp8_triton.rounded(x.contiguous(), unit, dtype, turned)
    plain = (x.float() / unit).to(dtype)
    return plain, plain.T[: x.shape[1] * turned].clone(memory_format=torch.contiguous_format)


@_rounded.register_fake
def _(x: Tensor, unit: Tensor, dtype: torch.dtype, turned: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty((x.shape[1] * turned, x.shape[0]), dtype=dtype)


def _narrowed(x: Tensor, dtype: torch.dtype, turned: bool) -> tuple[Tensor, Tensor, Tensor]:
    largest = x.abs().amax(dim=1).amax().float().clamp(min=1e-30)  # by rows first, which fuses with what makes `x`
    unit = torch.exp2(torch.ceil(torch.log2(largest / torch.finfo(dtype).max)))
    plain, other = _rounded(x, unit, dtype, turned)
    return plain, other, unit


def _product(a: Tensor, b: Tensor, a_unit: Tensor, b_unit: Tensor, dtype: torch.dtype, long: bool = False) -> Tensor:
    """`a @ b.T`. A `long` sum is widened as it goes, since fp8's own accumulator has few bits."""
    return torch._scaled_mm(a, b.T, a_unit, b_unit, out_dtype=dtype, use_fast_accum=not long)


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = _Linear.apply(x, weight, weight.requires_grad and torch.is_grad_enabled())
    return y if bias is None else y + bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, trains: bool) -> Tensor:
        ctx.trains = trains
        rows, rows_turned, rows_unit = _narrowed(x, VALUES, ctx.trains)
        own, own_turned, own_unit = _narrowed(weight, VALUES, True)
        ctx.save_for_backward(rows_turned, rows_unit, own_turned, own_unit)
        return _product(rows, own, rows_unit, own_unit, x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None, None]:
        rows_turned, rows_unit, own_turned, own_unit = ctx.saved_tensors
        gradient, turned, unit = _narrowed(dy, GRADIENTS, ctx.trains)
        d_weight = _product(turned, rows_turned, unit, rows_unit, dy.dtype, long=True) if ctx.trains else None
        return _product(gradient, own_turned, unit, own_unit, dy.dtype), d_weight, None

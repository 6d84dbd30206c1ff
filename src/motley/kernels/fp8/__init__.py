"""A linear layer whose three matmuls take their operands in fp8.

Each tensor is scaled by a power of two. A value's rounding is then the same whatever else its pack or its shard
holds, unless it is so small beside the largest that it falls below fp8's normal range.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from motley import private_apis
from motley.kernels.triton_operator import plain_operator

FIRST_CAPABILITY = (8, 9)  # of the GPUs that have fp8
MULTIPLE = 16  # of every size of such a matmul
VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2


def _both_layouts(x: Tensor, unit: Tensor, dtype: torch.dtype, turned: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty((x.shape[1] * turned, x.shape[0]), dtype=dtype)


@plain_operator(_both_layouts)
def _rounded(x: Tensor, unit: Tensor, dtype: torch.dtype, turned: bool) -> tuple[Tensor, Tensor]:
    """`x / unit`; and if `turned`, its transpose too."""
    if x.is_cuda:
        from motley.kernels.fp8 import fp8_triton  # Triton comes only with torch's GPU builds

        return fp8_triton.rounded(x.contiguous(), unit, dtype, turned)
    plain = (x.float() / unit).to(dtype)
    return plain, plain.T[: x.shape[1] * turned].clone(memory_format=torch.contiguous_format)


class Fp8Tensor(NamedTuple):
    plain: Tensor
    turned: Tensor
    unit: Tensor


def _unit(largest: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.exp2(torch.ceil(torch.log2(largest.float().clamp(min=1e-30) / torch.finfo(dtype).max)))


def _narrowed(x: Tensor, dtype: torch.dtype, turned: bool) -> Fp8Tensor:
    unit = _unit(x.abs().amax(dim=1).amax(), dtype)  # by rows first, which fuses with what makes `x`
    plain, other = _rounded(x, unit, dtype, turned)
    return Fp8Tensor(plain, other, unit)


@torch.no_grad()
def quantize_weights(weights: Sequence[Tensor]) -> list[Fp8Tensor]:
    """For all the packs of a step."""
    units = _unit(torch.stack(private_apis.foreach_norm(list(weights), math.inf)), VALUES)
    aligned = units[:, None].repeat(1, 4)[:, 0]  # cuBLAS wants each at a multiple of 16 bytes
    return [
        Fp8Tensor._make((*_rounded(weight, unit, VALUES, True), unit))
        for weight, unit in zip(weights, aligned, strict=True)
    ]


def _product(a: Tensor, b: Tensor, a_unit: Tensor, b_unit: Tensor, dtype: torch.dtype, long: bool = False) -> Tensor:
    """`a @ b.T`. A `long` sum is widened as it goes, since fp8's own accumulator has few bits."""
    return private_apis.scaled_mm(a, b.T, a_unit, b_unit, out_dtype=dtype, use_fast_accum=not long)


def fp8_linear(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, quantized: Fp8Tensor | None = None) -> Tensor:
    """The weights stand on top of each other. `quantized` are the same, if they have been rounded already."""
    weight = torch.cat(list(weights)) if len(weights) > 1 else weights[0]
    own = quantized or _narrowed(weight.detach(), VALUES, True)
    y = _Linear.apply(x, weight, *own, weight.requires_grad and torch.is_grad_enabled())
    return y if bias is None else y + bias


@torch.compiler.allow_in_graph
class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Tensor, plain: Tensor, turned: Tensor, unit: Tensor, trains: bool) -> Tensor:
        ctx.trains, rows = trains, _narrowed(x, VALUES, trains)
        ctx.save_for_backward(rows.turned, rows.unit, turned, unit)
        return _product(rows.plain, plain, rows.unit, unit, x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        rows, rows_unit, weight, weight_unit = ctx.saved_tensors
        plain, turned, unit = _narrowed(dy, GRADIENTS, ctx.trains)
        d_weight = _product(turned, rows, unit, rows_unit, dy.dtype, long=True) if ctx.trains else None
        return _product(plain, weight, unit, weight_unit, dy.dtype), d_weight, None, None, None, None

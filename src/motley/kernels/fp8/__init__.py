"""A linear layer whose three matmuls take their operands in fp8.

Each tensor has one scale, which is a power of two. A value's rounding is then the same whatever else its pack or its
shard holds, unless it is so small beside the largest that it falls below fp8's normal range.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from motley import private_apis
from motley.kernels.triton_operator import nondifferentiable_operator

FIRST_CAPABILITY = (8, 9)  # the lowest compute capability that has fp8
MULTIPLE = 16  # every size of an fp8 matmul must be a multiple of this
FORWARD_DTYPE = torch.float8_e4m3fn  # for activations and weights
GRADIENT_DTYPE = torch.float8_e5m2


class Fp8Tensor(NamedTuple):
    """A matrix that is about `data × scale`. An fp8 matmul takes only one layout, so the transpose is a copy."""

    data: Tensor
    transposed: Tensor  # has no rows if it was not asked for
    scale: Tensor


def fp8_linear(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, quantized: Fp8Tensor | None = None) -> Tensor:
    """A linear layer whose weight is `weights`, stacked by rows. `quantized` is that stack, if it is in fp8 already."""
    weight = torch.cat(list(weights)) if len(weights) > 1 else weights[0]
    weight_fp8 = quantized or _quantize(weight.detach(), FORWARD_DTYPE, with_transpose=True)
    trains = weight.requires_grad and torch.is_grad_enabled()
    y = _Fp8Linear.apply(x, weight, *weight_fp8, trains)
    return y if bias is None else y + bias


@torch.no_grad()
def quantize_weights(weights: Sequence[Tensor]) -> list[Fp8Tensor]:
    """Quantizes weights once, for all the packs of a step."""
    amaxes = torch.stack(private_apis.foreach_norm(list(weights), math.inf))
    scales = _scale_for(amaxes, FORWARD_DTYPE)
    aligned_scales = scales[:, None].repeat(1, 4)[:, 0]  # cuBLAS wants each at a multiple of 16 bytes
    quantized = []
    for weight, scale in zip(weights, aligned_scales, strict=True):
        data, transposed = _cast_to_fp8(weight, scale, FORWARD_DTYPE, True)
        quantized.append(Fp8Tensor(data, transposed, scale))
    return quantized


def _quantize(x: Tensor, dtype: torch.dtype, with_transpose: bool) -> Fp8Tensor:
    # The maximum is taken by rows first, since the compiler fuses that with the kernel that makes `x`.
    scale = _scale_for(x.abs().amax(dim=1).amax(), dtype)
    data, transposed = _cast_to_fp8(x, scale, dtype, with_transpose)
    return Fp8Tensor(data, transposed, scale)


def _scale_for(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """The least power of two that brings `amax` into the range of `dtype`."""
    return torch.exp2(torch.ceil(torch.log2(amax.float().clamp(min=1e-30) / torch.finfo(dtype).max)))


def _fake_cast(x: Tensor, scale: Tensor, dtype: torch.dtype, with_transpose: bool) -> tuple[Tensor, Tensor]:
    transposed_rows = x.shape[1] if with_transpose else 0
    return x.new_empty(x.shape, dtype=dtype), x.new_empty((transposed_rows, x.shape[0]), dtype=dtype)


@nondifferentiable_operator(_fake_cast)
def _cast_to_fp8(x: Tensor, scale: Tensor, dtype: torch.dtype, with_transpose: bool) -> tuple[Tensor, Tensor]:
    """Returns `x / scale` and its transpose, as in `Fp8Tensor`."""
    if x.is_cuda:
        from motley.kernels.fp8 import fp8_triton

        return fp8_triton.cast_to_fp8(x.contiguous(), scale, dtype, with_transpose)
    data = (x.float() / scale).to(dtype)
    transposed_rows = x.shape[1] if with_transpose else 0
    return data, data.T[:transposed_rows].clone(memory_format=torch.contiguous_format)


def _matmul(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype, fast_accum: bool) -> Tensor:
    """`a @ b.T`, in `dtype`."""
    return private_apis.scaled_mm(a, b.T, a_scale, b_scale, out_dtype=dtype, use_fast_accum=fast_accum)


@torch.compiler.allow_in_graph
class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,  # only receives the gradient
        weight_data: Tensor,
        weight_transposed: Tensor,
        weight_scale: Tensor,
        trains: bool,
    ) -> Tensor:
        ctx.trains = trains
        x_fp8 = _quantize(x, FORWARD_DTYPE, with_transpose=trains)
        ctx.save_for_backward(x_fp8.transposed, x_fp8.scale, weight_transposed, weight_scale)
        return _matmul(x_fp8.data, weight_data, x_fp8.scale, weight_scale, x.dtype, fast_accum=True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x_transposed, x_scale, weight_transposed, weight_scale = ctx.saved_tensors
        dy_fp8 = _quantize(dy, GRADIENT_DTYPE, with_transpose=ctx.trains)
        d_weight = None
        if ctx.trains:
            # This sum runs over all tokens, which is too long for the few bits of the fast accumulator.
            d_weight = _matmul(dy_fp8.transposed, x_transposed, dy_fp8.scale, x_scale, dy.dtype, fast_accum=False)
        dx = _matmul(dy_fp8.data, weight_transposed, dy_fp8.scale, weight_scale, dy.dtype, fast_accum=True)
        return dx, d_weight, None, None, None, None

"""The RMS norm or LayerNorm at the start of a residual block."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.kernels.triton_operator import bf16_on_cuda, nondifferentiable_operator

TRITON_MAX_WIDTH = 8192  # the kernel holds a whole row in its registers


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if bf16_on_cuda(x, weight) and not torch.compiler.is_compiling():
        return F.rms_norm(x, weight.shape, weight, eps)  # one kernel, and no copies in fp32
    x_fp32 = x.float()
    rstd = torch.rsqrt(x_fp32.square().mean(-1, keepdim=True) + eps)
    return weight * (x_fp32 * rstd).to(x.dtype)


def zero_centred_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Its gain is `1 + weight`. That sum is taken in fp32, since bf16 would round most of a small weight away."""
    x_fp32 = x.float()
    rstd = torch.rsqrt(x_fp32.square().mean(-1, keepdim=True) + eps)
    return (x_fp32 * rstd * (1 + weight.float())).to(x.dtype)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Compiled, it takes the mean and the variance in two steps. The compiler's own variance divides for each value."""
    if not torch.compiler.is_compiling():
        return F.layer_norm(x, weight.shape, weight, bias, eps)
    centred = x.float() - x.float().mean(dim=-1, keepdim=True)
    normed = centred * torch.rsqrt(centred.square().mean(dim=-1, keepdim=True) + eps)
    return (normed * weight + bias).to(x.dtype)


def norm_with_residual(
    hidden: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None, zero_centred: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns `hidden` for the residual connection, and its norm: with a `bias` LayerNorm, and else the RMS norm.

    In compiled code on a GPU, one kernel sums the gradients that come back along both, and computes the weights'.
    """
    is_compiled_for_gpu = torch.compiler.is_compiling() and bf16_on_cuda(hidden)
    if is_compiled_for_gpu and weight.requires_grad and len(weight) <= TRITON_MAX_WIDTH:
        return _NormWithResidual.apply(hidden, weight, bias, eps, zero_centred)
    return hidden, _norm(hidden, weight, bias, eps, zero_centred)


def _norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centred: bool) -> Tensor:
    if bias is not None:
        return layer_norm(x, weight, bias, eps)
    return zero_centred_rms_norm(x, weight, eps) if zero_centred else rms_norm(x, weight, eps)


@torch.compiler.allow_in_graph
class _NormWithResidual(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centred: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden, weight)
        ctx.eps = eps
        ctx.is_layer_norm = bias is not None
        ctx.zero_centred = zero_centred
        return hidden.view_as(hidden), _norm(hidden, weight, bias, eps, zero_centred)

    @staticmethod
    def backward(ctx: Any, d_residual: Tensor, dy: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None, None]:
        hidden, weight = ctx.saved_tensors
        gain = 1 + weight.float() if ctx.zero_centred else weight
        d_hidden, d_weights = _norm_with_residual_backward(d_residual, dy, hidden, gain, ctx.eps, ctx.is_layer_norm)
        return d_hidden, d_weights[0], d_weights[1] if ctx.is_layer_norm else None, None, None


def _fake_gradients(
    d_residual: Tensor, dy: Tensor, x: Tensor, weight: Tensor, eps: float, is_layer_norm: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty((2 if is_layer_norm else 1, weight.shape[0]))


@nondifferentiable_operator(_fake_gradients)
def _norm_with_residual_backward(
    d_residual: Tensor, dy: Tensor, x: Tensor, weight: Tensor, eps: float, is_layer_norm: bool
) -> tuple[Tensor, Tensor]:
    from motley.kernels.norm import norm_triton

    return norm_triton.backward(d_residual.contiguous(), dy.contiguous(), x.contiguous(), weight, eps, is_layer_norm)

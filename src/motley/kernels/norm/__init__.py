"""The RMS norm at the start of a residual block."""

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


def norm_with_residual(hidden: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns `hidden` for the residual connection, and its norm.

    In compiled code on a GPU, one kernel sums the gradients that come back along both, and computes the weight's.
    """
    is_compiled_for_gpu = torch.compiler.is_compiling() and bf16_on_cuda(hidden)
    if is_compiled_for_gpu and weight.requires_grad and len(weight) <= TRITON_MAX_WIDTH:
        return _NormWithResidual.apply(hidden, weight, eps)
    return hidden, rms_norm(hidden, weight, eps)


@torch.compiler.allow_in_graph
class _NormWithResidual(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden, weight)
        ctx.eps = eps
        return hidden.view_as(hidden), rms_norm(hidden, weight, eps)

    @staticmethod
    def backward(ctx: Any, d_residual: Tensor, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight = ctx.saved_tensors
        d_hidden, d_weight = _norm_with_residual_backward(d_residual, dy, hidden, weight, ctx.eps)
        return d_hidden, d_weight, None


def _fake_gradients(d_residual: Tensor, dy: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), torch.empty_like(weight)


@nondifferentiable_operator(_fake_gradients)
def _norm_with_residual_backward(
    d_residual: Tensor, dy: Tensor, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    from motley.kernels.norm import norm_triton

    return norm_triton.backward(d_residual.contiguous(), dy.contiguous(), x.contiguous(), weight, eps)

"""The RMS norm at the head of a residual block."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.kernels.triton_operator import bf16_on_cuda, plain_operator

WIDEST = 8192  # that the Triton kernel holds in its registers


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if bf16_on_cuda(x, weight) and not torch.compiler.is_compiling():
        return F.rms_norm(x, weight.shape, weight, eps)  # one kernel, and no copies in fp32
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def norm_with_residual(hidden: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`hidden` for the residual, and its norm. On a GPU, one pass joins their gradients and finds the weight's."""
    if torch.compiler.is_compiling() and bf16_on_cuda(hidden) and weight.requires_grad and len(weight) <= WIDEST:
        return _Branch.apply(hidden, weight, eps)
    return hidden, rms_norm(hidden, weight, eps)


@plain_operator(lambda _, __, x, weight, eps: (x.new_empty(x.shape), torch.empty_like(weight)))
def _branch_backward(d_residual: Tensor, dy: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    from motley.kernels.norm import norm_triton  # Triton comes only with torch's GPU builds

    return norm_triton.backward(d_residual.contiguous(), dy.contiguous(), x.contiguous(), weight, eps)


@torch.compiler.allow_in_graph
class _Branch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden, weight)
        ctx.eps = eps
        return hidden.view_as(hidden), rms_norm(hidden, weight, eps)

    @staticmethod
    def backward(ctx: Any, d_residual: Tensor, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        dx, d_weight = _branch_backward(d_residual, dy, *ctx.saved_tensors, ctx.eps)
        return dx, d_weight, None

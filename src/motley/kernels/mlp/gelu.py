"""An encoder's feed-forward layer on Hopper: `down(gelu(up(x)))`, with GELU in its tanh form.

An encoder is narrow and has many rows, so a pass of its own over the inner values costs a third of a matmul. Here the
first matmul adds the bias and applies GELU as it stores a tile. It also stores GELU's *slopes*, in place of its inputs.
The backward pass multiplies by those in the matmul that makes their gradient, and sums the bias's gradient there too.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.kernels.triton_operator import bf16_on_cuda, nondifferentiable_operator, on_hopper


def fits(x: Tensor, up: Tensor, down: Tensor) -> bool:
    """Whether `gelu_feed_forward` can take this input and these weights."""
    aligned = up.shape[1] % 8 == 0 and down.shape[1] % 8 == 0
    return bf16_on_cuda(x, up, down) and on_hopper() and aligned and x.shape[0] > 0


def gelu_feed_forward(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor) -> Tensor:
    x = x.contiguous()
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, up, up_bias, down, down_bias)):
        return _GeluFeedForward.apply(x, up, up_bias, down, down_bias)
    (inner,) = _gelu_linear(x, up, up_bias, False)
    return F.linear(inner, down, down_bias)


@torch.compiler.allow_in_graph
class _GeluFeedForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor) -> Tensor:
        inner, slopes = _gelu_linear(x, up, up_bias, True)
        ctx.save_for_backward(x, inner, slopes, up, down)
        return F.linear(inner, down, down_bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        x, inner, slopes, up, down = ctx.saved_tensors
        dy = dy.contiguous()
        d_inner, d_up_bias = _gelu_linear_backward(dy, down, slopes)
        return d_inner @ up, d_inner.T @ x, d_up_bias, dy.T @ inner, dy.sum(0)


def _fake_results(x: Tensor, up: Tensor, bias: Tensor, with_slopes: bool) -> list[Tensor]:
    return [x.new_empty((x.shape[0], up.shape[0])) for _ in range(2 if with_slopes else 1)]


@nondifferentiable_operator(_fake_results)
def _gelu_linear(x: Tensor, up: Tensor, bias: Tensor, with_slopes: bool) -> list[Tensor]:
    from motley.kernels.mlp import gelu_hopper

    return gelu_hopper.forward(x, up, bias, with_slopes)


def _fake_gradients(dy: Tensor, down: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    return slopes.new_empty(slopes.shape), slopes.new_empty(slopes.shape[1])


@nondifferentiable_operator(_fake_gradients)
def _gelu_linear_backward(dy: Tensor, down: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    from motley.kernels.mlp import gelu_hopper

    return gelu_hopper.backward(dy, down, slopes)

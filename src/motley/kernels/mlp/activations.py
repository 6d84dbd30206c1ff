"""A squared ReLU whose backward pass works from its result, which the next matmul saves anyway."""

from typing import Any

import torch
from torch import Tensor


def squared_relu(x: Tensor) -> Tensor:
    return _SquaredRelu.apply(x)


@torch.compiler.allow_in_graph
class _SquaredRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = x.relu().square_()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        return y.sqrt().mul_(2).mul_(dy)

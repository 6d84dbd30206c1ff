"""A squared ReLU whose backward pass works from its result, which the next matmul keeps anyway."""

from typing import Any

import torch
from torch import Tensor


def squared_relu(x: Tensor) -> Tensor:
    return _SquaredRelu.apply(x)


@torch.compiler.allow_in_graph
class _SquaredRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(y := x.relu().square_())
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return ctx.saved_tensors[0].sqrt().mul_(2).mul_(dy)

"""A bf16 weight's gradients from all packs of a step, summed in fp32.

The largest matmuls add their weights' gradients to the sum as they compute them, which saves a pass over both.
Compiled code reaches a sum through an operator that finds it by the weight's address. The operator's result is the
gradient of an `anchor`, a tensor without meaning, so it is not dropped.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from motley.kernels.triton_operator import on_hopper, plain_operator

LARGE = 2**20  # elements

_BY_ADDRESS: "WeakValueDictionary[int, MainGrad]" = WeakValueDictionary()


class MainGrad:
    def __init__(self, weight: Tensor) -> None:
        """It must not lead back to the weight, whose hook holds it: that cycle would never be collected."""
        self.total: Tensor | None = None
        self.alone = True  # the step has one pack, so the gradient stays in bf16
        weight.register_post_accumulate_grad_hook(self._collect)
        if weight.is_cuda:
            _BY_ADDRESS[weight.data_ptr()] = self

    @staticmethod
    def of(weight: Tensor) -> "MainGrad | None":
        return _BY_ADDRESS.get(weight.data_ptr()) if weight.is_cuda and type(weight) is nn.Parameter else None

    def _collect(self, weight: Tensor) -> None:
        gradient, weight.grad = weight.grad, None
        if gradient is not None:  # it is None where a matmul has added it already
            self.add(gradient)

    def add(self, gradient: Tensor) -> None:
        if self.total is None:
            self.total = gradient
        elif gradient.is_cuda and gradient.numel() >= LARGE:
            from motley.kernels.main_grad import (
                main_grad_triton as sums_triton,
            )  # Triton comes only with torch's GPU builds

            self.total = sums_triton.add(self.total.contiguous(), gradient.contiguous())
        else:
            self.total = self.total.float().add_(gradient)

    def add_product(self, dy: Tensor, x: Tensor) -> None:
        """Of a linear layer with these inputs, and these gradients of its outputs."""
        self.total = accumulate_product(self.total, dy, x, dy.dtype if self.alone else torch.float32)

    def add_grouped(self, dy: Tensor, x: Tensor, ends: Tensor) -> None:
        """The same for experts, whose rows end at `ends`."""
        from motley.kernels.main_grad import main_grad_triton as sums_triton
        from motley.kernels.mlp import gated_triton

        fresh, dtype = self.total is None, dy.dtype if self.alone else torch.float32
        if self.total is None:
            self.total = dy.new_empty((len(ends) * dy.shape[1], x.shape[1]), dtype=dtype)
        add = gated_triton.add_grouped if on_hopper() else sums_triton.add_grouped
        add(self.total, dy.contiguous(), x.contiguous(), ends, fresh)


def accumulate_product(total: Tensor | None, dy: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """`total + dy.T @ x`, in place. Without a `total`, the product alone, in `dtype`."""
    if total is None:
        return dy.T @ x if dtype == dy.dtype else torch.mm(dy.T, x, out_dtype=dtype)
    if total.dtype == dy.dtype:
        return total.addmm_(dy.T, x)
    return torch.addmm(total, dy.T, x, out_dtype=total.dtype, out=total)


def new_anchor(device: torch.device) -> Tensor:
    anchor = torch.zeros(1, device=device, requires_grad=True)
    anchor.register_post_accumulate_grad_hook(lambda own: setattr(own, "grad", None))
    return anchor


@plain_operator(lambda dy, *_: dy.new_empty(1, dtype=torch.float32))
def add_gradient(dy: Tensor, x: Tensor, weight: Tensor, ends: Tensor | None) -> Tensor:
    """To the sum of a linear layer's weight, or with `ends` of experts'. Returns an anchor's gradient."""
    if ends is None:
        _BY_ADDRESS[weight.data_ptr()].add_product(dy, x)
    else:
        _BY_ADDRESS[weight.data_ptr()].add_grouped(dy, x, ends)
    return dy.new_empty(1, dtype=torch.float32)


def summing(y: Tensor, x: Tensor, weight: Tensor, anchor: Tensor, ends: Tensor) -> Tensor:
    """`y`, made from `x` and the experts' detached `weight`. When its gradient comes, the weight's joins its sum."""
    return _Summing.apply(y, x.detach(), weight, anchor, ends)


@torch.compiler.allow_in_graph
class _Summing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, weight: Tensor, anchor: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, ends)
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return dy, None, None, add_gradient(dy, *ctx.saved_tensors), None

"""Linear layers whose weights are frozen, with LoRA or without. A weight is in the input's dtype, or in nf4.

An adapter takes its input down to `narrow = x @ A.T`, and from there up to `narrow @ B.T`. That term is written first,
and the frozen weight's matmul adds to it in place, so no pass over the outputs only sums them. The backward pass does
the same for the input's gradient. Layers that share an input share the matmuls of their adapters too.

Each frozen matmul is an operator of its own. So the compiler neither keeps a dequantized weight for the backward pass,
nor recomputes a layer's last matmul, of which the backward pass needs only `narrow`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.kernels.nf4 import count_inputs, dense
from motley.kernels.triton_operator import nondifferentiable_operator


class Adapter(NamedTuple):
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], times LoRA's scale


def joined_adapter(adapters: Sequence[Adapter]) -> Adapter:
    """One adapter that gives the outputs of all these side by side."""
    if len(adapters) == 1:
        return adapters[0]
    rank = adapters[0].a.shape[0]
    last = len(adapters) - 1
    on_diagonal = [F.pad(adapter.b, (at * rank, (last - at) * rank)) for at, adapter in enumerate(adapters)]
    return Adapter(torch.cat([adapter.a for adapter in adapters]), torch.cat(on_diagonal))


def frozen_linear(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, adapter: Adapter | None = None) -> Tensor:
    """`x @ (W + B @ A).T + bias`, where W is `weights` on top of each other. W and the bias get no gradient."""
    if not x.is_floating_point():  # some of transformers' layers round an input to their weight's dtype
        raise TypeError(f"a linear layer is given {x.dtype}; leave llm.quantize out")
    a, b = adapter or (None, None)
    if x.dim() == 2:
        return _FrozenLinear.apply(x, a, b, bias, *weights)
    outputs = _FrozenLinear.apply(x.reshape(-1, x.shape[-1]), a, b, bias, *weights)
    return outputs.view(*x.shape[:-1], outputs.shape[1])


@torch.compiler.allow_in_graph
class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor | None, b: Tensor | None, bias: Tensor | None, *weights: Tensor
    ) -> Tensor:
        narrow = None if a is None else x @ a.T
        ctx.save_for_backward(None if a is None else x, narrow, a, b, *weights)
        return frozen_outputs(x, list(weights), bias, narrow, b)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow, a, b, *weights = ctx.saved_tensors
        dx = d_narrow = d_a = d_b = None
        if a is not None:
            d_narrow = dy @ b
            d_a = d_narrow.T @ x
            d_b = dy.T @ narrow
        if ctx.needs_input_grad[0]:
            dx = _frozen_input_gradient(dy, weights, d_narrow, a)
        return dx, d_a, d_b, None, *(None for _ in weights)


def _empty_outputs(x: Tensor, weights: list[Tensor], *_: Tensor | None) -> Tensor:
    return x.new_empty((x.shape[0], sum(weight.shape[0] for weight in weights)))


@nondifferentiable_operator(_empty_outputs)
def frozen_outputs(
    x: Tensor, weights: list[Tensor], bias: Tensor | None, narrow: Tensor | None, b: Tensor | None
) -> Tensor:
    """`x @ W.T + narrow @ b.T + bias`"""
    if narrow is None or b is None:
        matrices = [dense(weight, x.dtype) for weight in weights]
        return F.linear(x, matrices[0] if len(matrices) == 1 else torch.cat(matrices), bias)
    outputs = F.linear(narrow, b, bias)
    for columns, weight in zip(_by_weight(outputs, weights), weights, strict=True):
        columns.addmm_(x, dense(weight, x.dtype).T)
    return outputs


def _empty_input_gradient(dy: Tensor, weights: list[Tensor], *_: Tensor | None) -> Tensor:
    return dy.new_empty((dy.shape[0], count_inputs(weights[0])))


@nondifferentiable_operator(_empty_input_gradient)
def _frozen_input_gradient(dy: Tensor, weights: list[Tensor], d_narrow: Tensor | None, a: Tensor | None) -> Tensor:
    start = None if d_narrow is None or a is None else d_narrow @ a
    return summed_products(_by_weight(dy, weights), weights, start)


def summed_products(dys: Sequence[Tensor], weights: Sequence[Tensor], start: Tensor | None) -> Tensor:
    """The sum of each `dy @ weight`, added to `start` in place."""
    total = start
    for dy, weight in zip(dys, weights, strict=True):
        total = dy @ dense(weight, dy.dtype) if total is None else total.addmm_(dy, dense(weight, dy.dtype))
    assert total is not None
    return total


def _by_weight(outputs: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    return outputs.split([len(weight) for weight in weights], dim=1)

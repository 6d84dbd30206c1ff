"""A feed-forward layer with a SiLU gate, or many experts of that kind, on Hopper.

One matmul makes the gates and the gated products. These two are all that the backward pass needs, so `up`'s own results
never reach memory. Weights are as in `experts.grouped_linear`; without `ends` there is a single layer.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.kernels.main_grad import add_gradient
from motley.kernels.triton_operator import bf16_on_cuda, on_hopper, plain_operator

WIDEST = 2048  # of a single layer: in a wider one, cuBLAS's lead is as large as what fusing saves


def fits(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> bool:
    aligned = gate.shape[1] % 8 == 0 and down.shape[1] % 8 == 0
    return bf16_on_cuda(x, gate, up, down) and on_hopper() and aligned and x.shape[0] > 0


def gated_feed_forward(
    x: Tensor, gate: Tensor, up: Tensor, down: Tensor, ends: Tensor | None = None, anchor: Tensor | None = None
) -> Tensor:
    """With an `anchor`, the weights' gradients go straight to their sums."""
    weights = (weight if anchor is None else weight.detach() for weight in (gate, up, down))
    return _GatedFeedForward.apply(x.contiguous(), *weights, ends, anchor)


def _kernels() -> Any:
    from motley.kernels.mlp import gated_triton  # Triton comes only with torch's GPU builds

    return gated_triton


def _results(x: Tensor, weight: Tensor, ends: Tensor | None) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0] // (1 if ends is None else ends.shape[0])))


@plain_operator(lambda x, gate, up, ends: (_results(x, gate, ends), _results(x, up, ends)))
def _gates_and_products(x: Tensor, gate: Tensor, up: Tensor, ends: Tensor | None) -> tuple[Tensor, Tensor]:
    return _kernels().gated(x, gate, up, ends)


@plain_operator(_results)
def _experts_down(products: Tensor, down: Tensor, ends: Tensor) -> Tensor:
    return _kernels().linear(products, down, ends)


@plain_operator(lambda dy, gates, *_: tuple(own.new_empty(own.shape) for own in (dy, gates, gates)))
def _gated_backward(
    dy: Tensor, gates: Tensor, products: Tensor, gate: Tensor, up: Tensor, down: Tensor, ends: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    kernels = _kernels()
    d_gates, d_ups = kernels.through_gate(dy @ down if ends is None else kernels.back(dy, down, ends), gates, products)
    return kernels.back(d_gates, gate, ends, (d_ups, up)), d_gates, d_ups


@plain_operator(lambda dy, x, ends: dy.new_empty((ends.shape[0] * dy.shape[1], x.shape[1])))
def _experts_gradient(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    _kernels().add_grouped(gradient := dy.new_empty((len(ends) * dy.shape[1], x.shape[1])), dy, x, ends, True)
    return gradient


@torch.compiler.allow_in_graph
class _GatedFeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, ends: Tensor | None, anchor: Tensor | None
    ) -> Tensor:
        gates, products = _gates_and_products(x, gate, up, ends)
        ctx.save_for_backward(x, gates, products, gate, up, down, ends)
        return F.linear(products, down) if ends is None else _experts_down(products, down, ends)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, gates, products, gate, up, down, ends), dy = ctx.saved_tensors, dy.contiguous()
        dx, d_gates, d_ups = _gated_backward(dy, gates, products, gate, up, down, ends)
        layers = (d_gates, x, gate), (d_ups, x, up), (dy, products, down)
        if ctx.needs_input_grad[5]:
            return dx, None, None, None, None, torch.cat([add_gradient(*layer, ends) for layer in layers]).sum(0, True)
        gradients = (
            (outer.T @ inputs if ends is None else _experts_gradient(outer, inputs, ends)) if wanted else None
            for (outer, inputs, _), wanted in zip(layers, ctx.needs_input_grad[1:4], strict=True)
        )
        return dx, *gradients, None, None

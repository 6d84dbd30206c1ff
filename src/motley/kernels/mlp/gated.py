"""A SwiGLU feed-forward layer on Hopper, or many experts of that kind: `down(silu(gate(x)) * up(x))`.

One Triton matmul computes the gates, `gate(x)`, and the products, `silu(gate(x)) * up(x)`. Only those two are saved for
the backward pass. `up(x)` follows from them, so it never reaches memory. In a wide MLP, cuBLAS is as fast without this
fusion, so there and wherever `fits` is false, the blocks in `models/blocks/` run their linear layers one by one.

Experts' weights are stacked by rows, as for `moe.grouped_linear`. The rows of `x` are sorted by expert, and each
expert's end at its entry of `ends`. Without `ends` there is a single layer.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.kernels.main_grad import add_to_main_grad
from motley.kernels.triton_operator import bf16_on_cuda, nondifferentiable_operator, on_hopper

MAX_WIDTH = 2048  # the widest single layer to fuse: beyond it, cuBLAS's lead is as large as what fusing saves


def fits(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> bool:
    """Whether `gated_feed_forward` can take this input and these weights."""
    aligned = gate.shape[1] % 8 == 0 and down.shape[1] % 8 == 0
    return bf16_on_cuda(x, gate, up, down) and on_hopper() and aligned and x.shape[0] > 0


def gated_feed_forward(
    x: Tensor, gate: Tensor, up: Tensor, down: Tensor, ends: Tensor | None = None, anchor: Tensor | None = None
) -> Tensor:
    """With an `anchor`, the weights' gradients are added straight to their `MainGrad`s."""
    x = x.contiguous()
    if anchor is not None:
        gate, up, down = gate.detach(), up.detach(), down.detach()
    return _GatedFeedForward.apply(x, gate, up, down, ends, anchor)


@torch.compiler.allow_in_graph
class _GatedFeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, ends: Tensor | None, anchor: Tensor | None
    ) -> Tensor:
        gates, products = _gates_and_products(x, gate, up, ends)
        ctx.save_for_backward(x, gates, products, gate, up, down, ends)
        if ends is None:
            return F.linear(products, down)
        return _experts_down(products, down, ends)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gates, products, gate, up, down, ends = ctx.saved_tensors
        _, gate_trains, up_trains, down_trains, _, has_anchor = ctx.needs_input_grad
        dy = dy.contiguous()
        dx, d_gates, d_ups = _gated_backward(dy, gates, products, gate, up, down, ends)
        if has_anchor:
            anchor_gradients = [
                add_to_main_grad(d_gates, x, gate, ends),
                add_to_main_grad(d_ups, x, up, ends),
                add_to_main_grad(dy, products, down, ends),
            ]
            return dx, None, None, None, None, torch.cat(anchor_gradients).sum(0, keepdim=True)
        d_gate = _weight_gradient(d_gates, x, ends) if gate_trains else None
        d_up = _weight_gradient(d_ups, x, ends) if up_trains else None
        d_down = _weight_gradient(dy, products, ends) if down_trains else None
        return dx, d_gate, d_up, d_down, None, None


def _weight_gradient(dy: Tensor, x: Tensor, ends: Tensor | None) -> Tensor:
    return dy.T @ x if ends is None else _experts_weight_gradient(dy, x, ends)


def _empty_output(x: Tensor, weight: Tensor, ends: Tensor | None) -> Tensor:
    experts = 1 if ends is None else ends.shape[0]
    return x.new_empty((x.shape[0], weight.shape[0] // experts))


def _fake_gates_and_products(x: Tensor, gate: Tensor, up: Tensor, ends: Tensor | None) -> tuple[Tensor, Tensor]:
    return _empty_output(x, gate, ends), _empty_output(x, up, ends)


@nondifferentiable_operator(_fake_gates_and_products)
def _gates_and_products(x: Tensor, gate: Tensor, up: Tensor, ends: Tensor | None) -> tuple[Tensor, Tensor]:
    from motley.kernels.mlp import gated_hopper

    return gated_hopper.gates_and_products(x, gate, up, ends)


@nondifferentiable_operator(_empty_output)
def _experts_down(products: Tensor, down: Tensor, ends: Tensor) -> Tensor:
    from motley.kernels.mlp import gated_hopper

    return gated_hopper.grouped_linear(products, down, ends)


def _fake_gradients(dy: Tensor, gates: Tensor, *_: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    return dy.new_empty(dy.shape), gates.new_empty(gates.shape), gates.new_empty(gates.shape)


@nondifferentiable_operator(_fake_gradients)
def _gated_backward(
    dy: Tensor, gates: Tensor, products: Tensor, gate: Tensor, up: Tensor, down: Tensor, ends: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `x`, `gate(x)` and `up(x)`."""
    from motley.kernels.mlp import gated_hopper

    d_products = dy @ down if ends is None else gated_hopper.input_gradient(dy, down, ends)
    d_gates, d_ups = gated_hopper.swiglu_backward(d_products, gates, products)
    dx = gated_hopper.input_gradient(d_gates, gate, ends, second_layer=(d_ups, up))
    return dx, d_gates, d_ups


def _empty_weight_gradient(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    return dy.new_empty((ends.shape[0] * dy.shape[1], x.shape[1]))


@nondifferentiable_operator(_empty_weight_gradient)
def _experts_weight_gradient(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    from motley.kernels.main_grad import main_grad_hopper

    gradient = _empty_weight_gradient(dy, x, ends)
    main_grad_hopper.grouped_wgrad(gradient, dy, x, ends, overwrite=True)
    return gradient

"""The experts' MLPs in single steps, without autograd, for a caller that puts communication between the steps.

Rows are sorted by expert. Each row's result is to be multiplied by its router's weight. The backward pass applies that
weight to the input of `down` instead, so it never needs the experts' results, nor runs `down` again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from motley.kernels.main_grad import MainGrad
from motley.kernels.mlp.activations import squared_relu
from motley.kernels.moe import fits_grouped_kernels, grouped_matmul
from motley.kernels.nf4 import dense
from motley.kernels.triton_operator import on_hopper

# From so many weights and mean rows on, a cuBLAS matmul for each expert's gradient beats the grouped kernel.
OWN_MATMUL_WEIGHTS = 2**22
OWN_MATMUL_ROWS = 2048


class Runs(NamedTuple):
    """Each expert's rows."""

    counts: list[int]
    ends: Tensor  # int32, on the device


class RowGradients(NamedTuple):
    router_weights: Tensor  # [rows]
    projections: tuple[Tensor, ...]  # of the results of `gate`, if there is one, and of `up`
    weighted_products: Tensor  # no gradient: the input of `down`, times the router's weights


class GradientFactors(NamedTuple):
    """Each expert's gradient of a weight is `dy.T @ x` over its rows."""

    dy: Tensor
    x: Tensor


@dataclass(frozen=True)
class ExpertMlps:
    """On any device, with any activation."""

    projections: tuple[Tensor, ...]  # the weights `gate`, if there is one, and `up`, each stacked by rows
    down: Tensor
    activation: Callable[[Tensor], Tensor]
    await_weights: Callable[[], None]  # each pass calls it before any method that reads the weights

    def trainable(self) -> tuple[Tensor, ...]:
        """The weights that can have a gradient."""
        return (*self.projections, self.down)

    def activate(self, rows: Tensor, runs: Runs) -> tuple[Tensor, ...]:
        """What `outputs` and `backward` need."""
        return tuple(self._linear(rows, weight, runs) for weight in self.projections)

    def outputs(self, activations: tuple[Tensor, ...], runs: Runs) -> Tensor:
        return self._linear(self._products(activations), self.down, runs)

    def backward(self, d_outputs: Tensor, activations: tuple[Tensor, ...], weights: Tensor, runs: Runs) -> RowGradients:
        """`d_outputs` is the gradient of the weighted results. `activations` may be overwritten."""
        d_products = self._linear_backward(d_outputs, self.down, runs)
        with torch.enable_grad():
            leaves = [value.detach().requires_grad_() for value in (weights, *activations)]
            weighted = (self._products(tuple(leaves[1:])) * leaves[0][:, None]).to(d_products.dtype)
            d_weights, *d_projections = torch.autograd.grad(weighted, leaves, d_products)
        return RowGradients(d_weights, tuple(d_projections), weighted.detach())

    def input_gradient(self, d_projections: tuple[Tensor, ...], runs: Runs) -> Tensor:
        pairs = zip(d_projections, self.projections, strict=True)
        first, *others = (self._linear_backward(gradient, weight, runs) for gradient, weight in pairs)
        return sum(others, first)

    def gradient_factors(
        self, rows: Tensor, d_outputs: Tensor, gradients: RowGradients, runs: Runs
    ) -> list[GradientFactors]:
        """Of each weight in `trainable`."""
        of_projections = [GradientFactors(d_projection, rows) for d_projection in gradients.projections]
        return [*of_projections, GradientFactors(d_outputs, gradients.weighted_products)]

    def _linear(self, x: Tensor, weight: Tensor, runs: Runs) -> Tensor:
        return expert_matmul(x, weight, runs, transposed=True)

    def _linear_backward(self, dy: Tensor, weight: Tensor, runs: Runs) -> Tensor:
        """The gradient of that layer's input."""
        return expert_matmul(dy, weight, runs, transposed=False)

    def _products(self, activations: tuple[Tensor, ...]) -> Tensor:
        first, *up = activations
        return self.activation(first) * up[0] if up else self.activation(first)


class HopperExpertMlps(ExpertMlps):
    """SwiGLU or a squared ReLU, applied as the matmul before it stores its tiles."""

    def activate(self, rows: Tensor, runs: Runs) -> tuple[Tensor, ...]:
        from motley.kernels.mlp import gated_hopper

        if len(self.projections) == 1:
            return (gated_hopper.grouped_linear(rows, self.projections[0], runs.ends, squared_relu=True),)
        gate, up = self.projections
        return gated_hopper.gates_and_products(rows, gate, up, runs.ends)

    def outputs(self, activations: tuple[Tensor, ...], runs: Runs) -> Tensor:
        from motley.kernels.mlp import gated_hopper

        return gated_hopper.grouped_linear(activations[-1], self.down, runs.ends)

    def backward(self, d_outputs: Tensor, activations: tuple[Tensor, ...], weights: Tensor, runs: Runs) -> RowGradients:
        from motley.kernels.mlp import gated_hopper
        from motley.kernels.moe import moe_triton

        *gates, products = activations
        d_products = gated_hopper.input_gradient(d_outputs, self.down, runs.ends)
        d_weights = moe_triton.weighted_activation_backward(d_products, gates[0] if gates else None, products, weights)
        return RowGradients(d_weights, (*gates, d_products), products)

    def input_gradient(self, d_projections: tuple[Tensor, ...], runs: Runs) -> Tensor:
        from motley.kernels.mlp import gated_hopper

        first, *second = zip(d_projections, self.projections, strict=True)
        return gated_hopper.input_gradient(*first, runs.ends, second_layer=second[0] if second else None)


def expert_mlps(
    gate: Tensor | None,
    up: Tensor,
    down: Tensor,
    activation: Callable[[Tensor], Tensor],
    is_silu: bool,
    await_weights: Callable[[], None] = lambda: None,
) -> ExpertMlps:
    """The fastest kind that can take these weights."""
    is_fusable = activation is squared_relu if gate is None else is_silu
    is_fused = is_fusable and fits_grouped_kernels(up) and fits_grouped_kernels(down) and on_hopper()
    projections = (up,) if gate is None else (gate, up)
    return (HopperExpertMlps if is_fused else ExpertMlps)(projections, down, activation, await_weights)


def weight_gradient(weight: Tensor, dy: Tensor, x: Tensor, runs: Runs) -> Tensor | None:
    """Each expert's `dy.T @ x`, stacked by rows. None where a kernel has added it to the weight's `MainGrad`."""
    main_grad = MainGrad.of(weight)
    if main_grad and fits_grouped_kernels(dy) and fits_grouped_kernels(x):
        fills_the_card = dy.shape[1] * x.shape[1] >= OWN_MATMUL_WEIGHTS
        if fills_the_card and len(x) >= OWN_MATMUL_ROWS * len(runs.counts):
            main_grad.add_products(dy.split(runs.counts), x.split(runs.counts))
        else:
            main_grad.add_grouped(dy, x, runs.ends)
        return None
    by_expert = zip(dy.split(runs.counts), x.split(runs.counts), strict=True)
    return torch.cat([expert_dy.T @ expert_x for expert_dy, expert_x in by_expert])


def expert_matmul(rows: Tensor, weight: Tensor, runs: Runs, transposed: bool) -> Tensor:
    """Each expert's rows times its part of a weight that is stacked by rows, or times that part's transpose."""
    matrices = dense(weight, rows.dtype).unflatten(0, (len(runs.counts), -1))
    return grouped_matmul(rows, matrices.mT if transposed else matrices, runs.counts, runs.ends)

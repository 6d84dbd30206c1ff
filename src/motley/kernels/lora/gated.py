"""A frozen SwiGLU feed-forward layer with an adapter on each of its three weights: `down(silu(gate(x)) * up(x))`.

Its inner values are a layer's largest, and three adapters would cost ten more passes over them. So the kernel of the
activation does all of the adapters' work on that side, while a tile is in its registers. What is saved of `gate(x)` and
`up(x)` lacks the adapters' terms, which the backward pass adds again.

The adapters' matrices on the inner side are stacked as `wide`, [3, inner, rank]: the gate's B, `up`'s B, and `down`'s A
transposed. What they multiply stands side by side in `narrow`, [rows, 2 or 3 × rank]: `x @ A.T` of the gate and of
`up`, and in the backward pass also `dy @ B` of `down`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.kernels.lora import Adapter, frozen_outputs, summed_products
from motley.kernels.triton_operator import bf16_on_cuda, nondifferentiable_operator

RANK_MULTIPLE = 16  # the least that Triton's `dot` takes
MAX_RANK = 32  # beyond it, the kernel runs out of registers


def fits(x: Tensor, rank: int) -> bool:
    """Whether `adapted_feed_forward` can take this input, and adapters of this rank."""
    return rank <= MAX_RANK and (bf16_on_cuda(x) or not x.is_cuda)


def adapted_feed_forward(x: Tensor, weights: Sequence[Tensor], adapters: Sequence[Adapter]) -> Tensor:
    """`weights` and `adapters` are those of the gate, `up` and `down`."""
    gate, up, down = (_padded(adapter) for adapter in adapters)
    wide = torch.stack([gate.b, up.b, down.a.T])
    return _AdaptedFeedForward.apply(x, torch.cat([gate.a, up.a]), wide, down.b, *weights)


def _padded(adapter: Adapter) -> Adapter:
    padding = -adapter.a.shape[0] % RANK_MULTIPLE
    return Adapter(F.pad(adapter.a, (0, 0, 0, padding)), F.pad(adapter.b, (0, padding))) if padding else adapter


@torch.compiler.allow_in_graph
class _AdaptedFeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, first_a: Tensor, wide: Tensor, down_b: Tensor, gate: Tensor, up: Tensor, down: Tensor
    ) -> Tensor:
        narrow = x @ first_a.T
        gates = frozen_outputs(x, [gate], None, None, None)
        ups = frozen_outputs(x, [up], None, None, None)
        ctx.save_for_backward(x, narrow, gates, ups, first_a, wide, down_b, gate, up, down)
        products, down_narrow = _adapted_swiglu(gates, ups, narrow, wide)
        return frozen_outputs(products, [down], None, down_narrow, down_b)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow, gates, ups, first_a, wide, down_b, *weights = ctx.saved_tensors
        all_narrow = torch.cat([narrow, dy @ down_b], dim=1)
        dx, reduced, d_wide = _adapted_backward(dy, gates, ups, all_narrow, wide, first_a, weights)
        d_narrow, down_narrow = reduced.split([first_a.shape[0], down_b.shape[1]], dim=1)
        return dx, d_narrow.T @ x, d_wide, dy.T @ down_narrow, None, None, None


def _fake_products(gates: Tensor, ups: Tensor, narrow: Tensor, wide: Tensor) -> tuple[Tensor, Tensor]:
    return gates.new_empty(gates.shape), gates.new_empty((gates.shape[0], wide.shape[2]))


@nondifferentiable_operator(_fake_products)
def _adapted_swiglu(gates: Tensor, ups: Tensor, narrow: Tensor, wide: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the products, and `products @ A.T` of `down`."""
    if not gates.is_cuda:
        return swiglu(gates, ups, narrow, wide)
    from motley.kernels.lora import gated_triton  # Triton comes only with torch's GPU builds

    return gated_triton.swiglu(gates, ups, narrow, wide)


def _fake_gradients(
    dy: Tensor, gates: Tensor, ups: Tensor, narrow: Tensor, wide: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return dy.new_empty(dy.shape), narrow.new_empty(narrow.shape), wide.new_empty(wide.shape)


@nondifferentiable_operator(_fake_gradients)
def _adapted_backward(
    dy: Tensor, gates: Tensor, ups: Tensor, narrow: Tensor, wide: Tensor, first_a: Tensor, weights: list[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradient of `x`, and the last two results of `swiglu_backward`."""
    gate, up, down = weights
    d_products = summed_products([dy], [down], None)
    if dy.is_cuda:
        from motley.kernels.lora import gated_triton

        d_gates, d_ups, reduced, d_wide = gated_triton.swiglu_backward(d_products, gates, ups, narrow, wide)
    else:
        d_gates, d_ups, reduced, d_wide = swiglu_backward(d_products, gates, ups, narrow, wide)
    dx = summed_products([d_gates, d_ups], [gate, up], reduced[:, : len(first_a)] @ first_a)
    return dx, reduced, d_wide


def swiglu(gates: Tensor, ups: Tensor, narrow: Tensor, wide: Tensor) -> tuple[Tensor, Tensor]:
    gate_narrow, up_narrow = narrow.chunk(2, dim=1)
    gates = gates.addmm(gate_narrow, wide[0].T)
    ups = ups.addmm(up_narrow, wide[1].T)
    products = F.silu(gates, inplace=True).mul_(ups)
    return products, products @ wide[2]


def swiglu_backward(
    d_products: Tensor, gates: Tensor, ups: Tensor, narrow: Tensor, wide: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of the gates and of the `ups`; `reduced`; and the gradient of `wide`.

    `reduced` is those two gradients and the products, each times its matrix in `wide`, side by side.
    """
    narrows = narrow.chunk(3, dim=1)
    gates = gates.addmm(narrows[0], wide[0].T)
    ups = ups.addmm(narrows[1], wide[1].T)
    d_products = d_products.addmm(narrows[2], wide[2].T)
    sigmoids = gates.sigmoid()
    activated = gates * sigmoids
    d_gates = d_products * ups * (sigmoids + activated * (1 - sigmoids))
    d_ups = d_products * activated
    inner = d_gates, d_ups, activated * ups
    reduced = torch.cat([values @ matrix for values, matrix in zip(inner, wide, strict=True)], dim=1)
    d_wide = torch.stack([values.T @ columns for values, columns in zip(inner, narrows, strict=True)])
    return d_gates, d_ups, reduced, d_wide

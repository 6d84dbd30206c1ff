"""A feed-forward block, gated or not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from motley.kernels.lora import gated as lora_gated
from motley.kernels.mlp import gated
from motley.kernels.mlp.activations import squared_relu
from motley.models.blocks.common import Context, RmsNorm
from motley.models.blocks.shape import BlockShape, Footprint
from motley.models.blocks.splits import ChannelSplit
from motley.models.linear import FusedGradients, Linear, can_overlap
from motley.models.parallel_hooks import ParallelHooks


@dataclass(frozen=True)
class MlpShape(BlockShape):
    inner: int
    activation: str
    bias: bool = False
    gated: bool = True

    name = "mlp"
    efficiency = 0.9
    row_wise = True

    def build(self, width: int, eps: float) -> "Mlp":
        return Mlp(self, width, eps)

    def work(self, width: int) -> int:
        matrices = 3 if self.gated else 2
        return matrices * width * self.inner

    def split(self) -> ChannelSplit:
        return ChannelSplit(column_parallel=("gate", "up") if self.gated else ("up",), row_parallel="down")

    def last_matmul_inputs(self) -> int:
        return self.inner

    def footprint(self, width: int, trains: bool) -> Footprint:
        inner = self.inner
        if self.activation == "relu2" and not self.gated:  # its gradient follows from its result alone
            return Footprint(forward=2 * inner, backward=3 * inner, saved=inner, transient=inner)
        inputs = 2 * inner if self.gated else inner  # of the activation
        result = inner if trains else 0  # only the gradient of `down` needs it
        return Footprint(forward=inputs + inner, backward=2 * inputs + inner, saved=inputs + result, transient=inputs)

    def remade_values(self) -> int:
        return self.inner if self.gated else 0


def activation_named(name: str) -> Callable[[Tensor], Tensor]:
    return squared_relu if name == "relu2" else ACT2FN[name]


class FeedForward(FusedGradients):
    """The MLP without norm and residual. It is also a shared expert."""

    def __init__(self, shape: MlpShape, width: int) -> None:
        super().__init__()
        self.gate = Linear.sized(width, shape.inner, shape.bias) if shape.gated else None
        self.up = Linear.sized(width, shape.inner, shape.bias)
        self.down = Linear.sized(shape.inner, width, shape.bias)
        self.activation = activation_named(shape.activation)
        self.is_silu = shape.activation == "silu"

    def transform(self, x: Tensor, context: Context) -> Tensor:
        if self.gate is not None and self._fits_fused_kernel(x):
            weights = self.gate.weight, self.up.weight, self.down.weight
            return self.down.hooks.scatter(gated.gated_feed_forward(x, *weights, anchor=self.anchor))
        if self._fits_adapted_kernel(x):
            linears = [*self._projections(), self.down]
            adapters = [linear.adapter() for linear in linears]
            partial = lora_gated.adapted_feed_forward(x, [linear.weight for linear in linears], adapters)
            return self.down.hooks.scatter(partial)
        return self._from_projections([linear(x) for linear in self._projections()], context)

    def _projections(self) -> list[Linear]:
        return [self.up] if self.gate is None else [self.gate, self.up]

    def _fits_fused_kernel(self, x: Tensor) -> bool:
        if self.gate is None or not self.is_silu or not self.down.is_plain_matmul() or x.shape[1] > gated.MAX_WIDTH:
            return False
        return gated.fits(x, self.gate.weight, self.up.weight, self.down.weight)

    def _fits_adapted_kernel(self, x: Tensor) -> bool:
        down = self.down
        if self.gate is None or not self.is_silu or down.lora_a is None or down.bias is not None:
            return False
        return down.fuses_adapter() and lora_gated.fits(x, rank=down.lora_a.shape[0])

    def _from_projections(self, projected: Sequence[Tensor], context: Context) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(projected[0]))
        gate, up = projected
        if torch.compiler.is_compiling() and self.down.format.fuses_adapters and context.recompute == "none":
            # The backward pass reads both anyway and makes their product again, so a third less is kept. The compiler
            # always keeps a checkpoint's inputs, so this one would defeat a checkpoint around the whole layer.
            return checkpoint(self._down_of_product, gate, up, use_reentrant=False)
        return self._down_of_product(gate, up)

    def _down_of_product(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.down(self.activation(gate) * up)


class Mlp(FeedForward):
    def __init__(self, shape: MlpShape, width: int, eps: float) -> None:
        super().__init__(shape, width)
        self.norm = RmsNorm(width, eps)
        self.hooks = ParallelHooks()

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        hidden, normed = self.norm.with_residual(hidden)
        if self.up.is_plain_matmul() and can_overlap(self.up, self.hooks) and not self._fits_fused_kernel(normed):
            weights = [linear.weight for linear in self._projections()]
            projected = self.hooks.gather_and_project(normed, weights, self.up.anchor_if_large())
            return hidden + self._from_projections(projected, context)
        return hidden + self.transform(self.hooks.gather(normed), context)

"""A feed-forward block, gated or not."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from motley.kernels.mlp import gated
from motley.kernels.mlp.activations import squared_relu
from motley.models.blocks.common import Context, RmsNorm
from motley.models.linear import Linear
from motley.models.parallel_hooks import ParallelHooks


@dataclass(frozen=True)
class MlpShape:
    inner: int
    activation: str
    bias: bool = False
    gated: bool = True

    def work(self, width: int) -> int:
        return (2 + self.gated) * width * self.inner


def activation_named(name: str) -> Callable[[Tensor], Tensor]:
    return squared_relu if name == "relu2" else ACT2FN[name]


class FeedForward(nn.Module):
    def __init__(self, shape: MlpShape, width: int) -> None:
        super().__init__()
        self.gate = Linear.sized(width, shape.inner, shape.bias) if shape.gated else None
        self.up = Linear.sized(width, shape.inner, shape.bias)
        self.down = Linear.sized(shape.inner, width, shape.bias)
        self.activation, self.silu = activation_named(shape.activation), shape.activation == "silu"
        self.anchor: Tensor | None = None  # see `kernels.sums`
        self.in_recomputed_layer = False

    def transform(self, x: Tensor) -> Tensor:
        if not self.gate:
            return self.down(self.activation(self.up(x)))
        weights = self.gate.weight, self.up.weight, self.down.weight
        if self.silu and self.down.is_bare() and x.shape[1] <= gated.WIDEST and gated.fits(x, *weights):
            return self.down.hooks.scatter(gated.gated_feed_forward(x, *weights, anchor=self.anchor))
        gate, up = self.gate(x), self.up(x)
        if torch.compiler.is_compiling() and not self.down.fp8 and not self.in_recomputed_layer:
            # The backward pass reads both anyway and makes their product again, so a third less is kept. The compiler
            # always keeps a checkpoint's inputs, so this one would defeat a checkpoint around the whole layer.
            return checkpoint(self._from_both, gate, up, use_reentrant=False)
        return self._from_both(gate, up)

    def _from_both(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.down(self.activation(gate) * up)


class Mlp(FeedForward):
    def __init__(self, shape: MlpShape, width: int, eps: float) -> None:
        super().__init__(shape, width)
        self.norm, self.hooks = RmsNorm(width, eps), ParallelHooks()

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        hidden, normed = self.norm.with_residual(
            hidden if context.wanted is None else hidden.index_select(0, context.wanted)
        )
        return hidden + self.transform(self.hooks.gather(normed))

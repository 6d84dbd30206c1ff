"""A feed-forward block, gated or not."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from motley.models.blocks.common import Context, RmsNorm
from motley.models.linear import Linear
from motley.models.seams import Seams


@dataclass(frozen=True)
class MlpShape:
    inner: int
    activation: str
    bias: bool = False
    gated: bool = True

    def work(self, width: int) -> int:
        return (2 + self.gated) * width * self.inner


class FeedForward(nn.Module):
    def __init__(self, shape: MlpShape, width: int) -> None:
        super().__init__()
        self.gate = Linear.sized(width, shape.inner, shape.bias) if shape.gated else None
        self.up = Linear.sized(width, shape.inner, shape.bias)
        self.down = Linear.sized(shape.inner, width, shape.bias)
        self.activation = ACT2FN[shape.activation]

    def transform(self, x: Tensor) -> Tensor:
        if not self.gate:
            return self.down(self.activation(self.up(x)))
        gate, up = self.gate(x), self.up(x)
        if torch.compiler.is_compiling() and not self.down.fp8:
            # The backward pass reads both anyway and makes their product again, so a third less is kept.
            return checkpoint(self._from_both, gate, up, use_reentrant=False)
        return self._from_both(gate, up)

    def _from_both(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.down(self.activation(gate) * up)


class Mlp(FeedForward):
    def __init__(self, shape: MlpShape, width: int, eps: float) -> None:
        super().__init__(shape, width)
        self.norm, self.seams = RmsNorm(width, eps), Seams()

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        hidden, normed = self.norm.branch(hidden if context.wanted is None else hidden.index_select(0, context.wanted))
        return hidden + self.transform(self.seams.gather(normed))

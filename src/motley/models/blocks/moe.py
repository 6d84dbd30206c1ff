"""A mixture of experts that drops no token. It works on whichever rows a rank holds, so it gathers none."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from motley.kernels.mlp import gated
from motley.kernels.moe import combine, dispatch, grouped_linear, sort_by_expert
from motley.models.blocks.common import Context, RmsNorm
from motley.models.blocks.mlp import FeedForward, MlpShape, activation_named
from motley.models.blocks.router import Router, RouterShape
from motley.models.linear import Linear, blank
from motley.models.parallel_hooks import ParallelHooks


@dataclass(frozen=True)
class MoeShape:
    router: RouterShape
    expert: MlpShape
    shared: MlpShape | None = None
    latent: int | None = None  # a narrower width that the routed experts work in
    latent_bias: bool = False

    def work(self, width: int) -> int:
        routed = self.router.top_k * self.expert.work(self.latent or width) + 2 * width * (self.latent or 0)
        return routed + (self.shared.work(width) if self.shared else 0)


class Experts(nn.Module):
    """Each weight is all experts' stacked by rows, which FSDP can cut evenly however few the experts are."""

    def __init__(self, shape: MlpShape, count: int, width: int) -> None:
        super().__init__()
        self.gate = blank(count * shape.inner, width) if shape.gated else None
        self.up, self.down = blank(count * shape.inner, width), blank(count * width, shape.inner)
        self.activation, self.silu = activation_named(shape.activation), shape.activation == "silu"
        self.anchor: Tensor | None = None  # see `kernels.sums`

    @property
    def anchors(self) -> dict[str, Tensor]:
        """By weight."""
        return {} if self.anchor is None else {name: self.anchor for name, _ in self.named_parameters()}

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        if self.gate is not None and self.silu and gated.fits(rows, self.gate, self.up, self.down):
            ends = counts.cumsum(0, dtype=torch.int32)
            return gated.gated_feed_forward(rows, self.gate, self.up, self.down, ends, self.anchor)
        inner = grouped_linear(rows, self.up, counts, self.anchor)
        if self.gate is None:
            inner = self.activation(inner)
        else:
            inner = self.activation(grouped_linear(rows, self.gate, counts, self.anchor)) * inner
        return grouped_linear(inner, self.down, counts, self.anchor)


class Moe(nn.Module):
    def __init__(self, shape: MoeShape, width: int, eps: float) -> None:
        super().__init__()
        self.shape, self.hooks = shape, ParallelHooks()
        self.norm, self.router = RmsNorm(width, eps), Router(shape.router, width)
        self.experts = Experts(shape.expert, shape.router.experts, shape.latent or width)
        self.shared = FeedForward(shape.shared, width) if shape.shared else None
        self.narrow = Linear.sized(width, shape.latent, shape.latent_bias) if shape.latent else nn.Identity()
        self.widen = Linear.sized(shape.latent, width, shape.latent_bias) if shape.latent else nn.Identity()

    def forward(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        hidden, x = self.norm.with_residual(hidden)
        choices, weights, load = self.router(x, context)
        keys = choices.flatten()
        order, inverse = sort_by_expert(keys, self.shape.router.experts)
        counts = torch.searchsorted(keys[order], torch.arange(self.shape.router.experts + 1, device=x.device)).diff()

        places = order, inverse.view(choices.shape)
        answers = self.hooks.at_experts(self.experts, dispatch(self.narrow(x), *places), counts)
        mixed = self.widen(combine(answers, weights, *places))
        return hidden + (mixed + self.shared.transform(x) if self.shared else mixed), load

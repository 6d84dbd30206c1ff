"""Which experts a token goes to, and what keeps their loads even."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from motley.kernels.moe import fp32_linear, top_k_experts
from motley.models.blocks.common import Context
from motley.models.linear import blank
from motley.models.parallel_hooks import ParallelHooks


@dataclass(frozen=True)
class RouterShape:
    experts: int
    top_k: int
    scores: Literal["softmax", "sigmoid"]
    normalise: bool  # the chosen experts' scores, to a sum of one
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    selection_bias: bool = False  # it takes part in the choice, but not in the weights


class Router(nn.Module):
    selection_bias: Tensor | None

    def __init__(self, shape: RouterShape, width: int) -> None:
        super().__init__()
        self.shape, self.hooks = shape, ParallelHooks()
        self.weight = blank(shape.experts, width)
        self.register_buffer("selection_bias", torch.zeros(shape.experts) if shape.selection_bias else None)
        self.balance = 0.0  # the factor of the balance loss

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor | None]:
        """Choices and their weights, both [tokens, top_k]; and the load: tokens by expert, then the balance loss."""
        shape, logits = self.shape, fp32_linear(x, self.weight)
        scores = logits.softmax(dim=1) if shape.scores == "softmax" else logits.sigmoid()
        choices = self._choose(scores.detach())
        weights = scores.gather(1, choices)
        if shape.normalise:
            weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
        if context.shares is None:
            return choices, weights * shape.scale, None

        shares = context.shares
        chosen = torch.zeros_like(logits).scatter(1, choices, 1.0) * (shares.weight > 0)[:, None]
        loss = logits.new_zeros(())
        if self.balance:
            counts = logits.new_zeros((context.documents.starts.shape[0], shape.experts))
            counts = self.hooks.sum_over_slices(counts.index_add(0, shares.document, chosen))
            probabilities = scores / (scores.sum(dim=1, keepdim=True) + 1e-20)
            by_token = (counts[shares.document] * probabilities).sum(dim=1)
            loss = (by_token * shares.weight).sum() * (self.balance * shape.experts / shape.top_k)
            weights = _WithLoss.apply(weights, loss)
        return choices, weights * shape.scale, torch.cat([chosen.sum(dim=0), loss.detach()[None]])

    def _choose(self, scores: Tensor) -> Tensor:
        shape = self.shape
        if self.selection_bias is not None:
            scores = scores + self.selection_bias
        if shape.top_groups < shape.groups:  # a group is as good as its two best experts
            grouped = scores.unflatten(1, (shape.groups, -1))
            merits = grouped.topk(2, dim=2).values.sum(dim=2)
            kept = torch.zeros_like(merits).scatter(1, merits.topk(shape.top_groups, dim=1).indices, 1.0)
            scores = grouped.masked_fill(kept[:, :, None] == 0, -torch.inf).flatten(1)
        return top_k_experts(scores, shape.top_k)


@torch.compiler.allow_in_graph
class _WithLoss(torch.autograd.Function):
    """Passes `value` on. When its gradient comes back, so does one for `loss`, on whichever stage that was found."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, loss: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones(())

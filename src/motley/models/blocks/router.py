"""Which experts a token goes to, and what keeps their loads even."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from motley.kernels.documents import Documents
from motley.kernels.moe import fp32_linear, top_k_experts
from motley.models.blocks.common import BalanceWeights, Context
from motley.models.linear import meta_parameter
from motley.models.parallel_hooks import ParallelHooks

TINY = 1e-20  # keeps a sum of sigmoid scores from being zero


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
        self.shape = shape
        self.hooks = ParallelHooks()
        self.weight = meta_parameter(shape.experts, width)
        self.register_buffer("selection_bias", torch.zeros(shape.experts) if shape.selection_bias else None)
        self.balance_factor = 0.0  # the coefficient of the auxiliary balance loss

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor | None]:
        """The chosen experts and their weights, both [tokens, top_k], and in training the load.

        The load is [experts + 1]: each expert's tokens, and then the balance loss.
        """
        shape = self.shape
        logits = fp32_linear(x, self.weight)
        scores = logits.softmax(dim=1) if shape.scores == "softmax" else logits.sigmoid()
        choices = self._choose(scores.detach())
        weights = scores.gather(1, choices)
        if shape.normalise:
            weights = weights / (weights.sum(dim=1, keepdim=True) + TINY)
        if context.balance is None:
            return choices, weights * shape.scale, None

        is_real_token = (context.balance.weight > 0)[:, None]
        chosen = torch.zeros_like(logits).scatter(1, choices, 1.0) * is_real_token  # [tokens, experts]
        loss = logits.new_zeros(())
        if self.balance_factor:
            loss = self._balance_loss(scores, chosen, context.balance, context.documents)
            weights = _WithLoss.apply(weights, loss)
        load = torch.cat([chosen.sum(dim=0), loss.detach()[None]])
        return choices, weights * shape.scale, load

    def _choose(self, scores: Tensor) -> Tensor:
        shape = self.shape
        if self.selection_bias is not None:
            scores = scores + self.selection_bias
        if shape.top_groups < shape.groups:  # a group is as good as its two best experts
            grouped = scores.unflatten(1, (shape.groups, -1))
            group_scores = grouped.topk(2, dim=2).values.sum(dim=2)
            best_groups = group_scores.topk(shape.top_groups, dim=1).indices
            kept = torch.zeros_like(group_scores).scatter(1, best_groups, 1.0)
            scores = grouped.masked_fill(kept[:, :, None] == 0, -torch.inf).flatten(1)
        return top_k_experts(scores, shape.top_k)

    def _balance_loss(self, scores: Tensor, chosen: Tensor, balance: BalanceWeights, documents: Documents) -> Tensor:
        """Switch Transformer's loss within each document, so that it does not depend on what shares a pack."""
        shape = self.shape
        counts = scores.new_zeros((documents.starts.shape[0], shape.experts))
        counts = self.hooks.sum_over_slices(counts.index_add(0, balance.document, chosen))
        probabilities = scores / (scores.sum(dim=1, keepdim=True) + TINY)
        by_token = (counts[balance.document] * probabilities).sum(dim=1)
        return (by_token * balance.weight).sum() * (self.balance_factor * shape.experts / shape.top_k)


@torch.compiler.allow_in_graph
class _WithLoss(torch.autograd.Function):
    """Passes `value` on. When its gradient comes back, so does one for `loss`, on whichever stage that was found."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, loss: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones(())

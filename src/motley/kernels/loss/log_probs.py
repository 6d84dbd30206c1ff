"""Log-probabilities from the output head with ordinary autograd, for losses that couple tokens or need several a row.

All logits never exist at once here either: the backward pass computes each chunk's again. The arguments are those of
`head_loss`.
"""

from dataclasses import dataclass
from math import ceil
from typing import Any

import torch
from torch import Tensor

from motley.kernels.loss import Combine, chunk_logits, chunk_rows, scaled, target_log_probs
from motley.kernels.main_grad import MainGrad, accumulate_product

FP32_COST = 8  # a chunk that is worked on in fp32 takes so many times the memory of one that stays in bf16


def head_log_probs(hidden: Tensor, weight: Tensor, targets: Tensor, combine: Combine, widest: int) -> Tensor:
    """In fp32, and in the shape of `targets`: [rows], or [rows, k]."""
    if targets.dim() == 1:
        return _LogProbs.apply(hidden, weight, _OneTarget(targets, combine), _chunks(hidden, widest))
    return _LogProbs.apply(hidden, weight, _SeveralTargets(targets, combine), _chunks(hidden, widest * FP32_COST))


@torch.no_grad()
def head_top(hidden: Tensor, weight: Tensor, k: int, combine: Combine, widest: int) -> tuple[Tensor, Tensor]:
    """The log-probabilities of the likeliest tokens in this slice of the vocabulary, and their rows in `weight`.

    Both are [rows, k]. A slice of fewer than k tokens is filled up with impossible ones.
    """
    log_probs = hidden.new_full((len(hidden), k), -torch.inf, dtype=torch.float32)
    ids = hidden.new_zeros((len(hidden), k), dtype=torch.int64)
    found = min(k, len(weight))
    for rows in _chunks(hidden, widest * FP32_COST):
        logits = _fp32_logits(hidden[rows], weight)
        local_sums = logits.logsumexp(dim=1)
        log_sums, _ = combine(torch.stack([local_sums, torch.zeros_like(local_sums)]))
        top = logits.topk(found)
        log_probs[rows, :found] = top.values - log_sums[:, None]
        ids[rows, :found] = top.indices
        del logits  # before the next chunk's are made
    return log_probs, ids


def _chunks(hidden: Tensor, widest: int) -> list[slice]:
    count = ceil(len(hidden) * widest / chunk_logits(hidden.device.type, trains=False))
    return chunk_rows(len(hidden), max(count, 1))


def _fp32_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    if hidden.is_cuda and hidden.dtype != torch.float32 and len(hidden):
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
    return (hidden @ weight.T).float()


@dataclass(frozen=True)
class _OneTarget:
    """Through the kernels of the fused loss."""

    targets: Tensor  # [rows]
    combine: Combine

    def log_probs(self, hidden: Tensor, weight: Tensor, rows: slice) -> Tensor:
        return target_log_probs(hidden[rows], weight, self.targets[rows], self.combine)[0]

    def d_logits(self, hidden: Tensor, weight: Tensor, rows: slice, d_log_probs: Tensor) -> tuple[Tensor, Tensor]:
        """As a matrix, and a factor for each of its rows."""
        _, d_logits, divisors = target_log_probs(hidden[rows], weight, self.targets[rows], self.combine)
        return d_logits, (-d_log_probs / divisors)[:, None]


@dataclass(frozen=True)
class _SeveralTargets:
    targets: Tensor  # [rows, k]
    combine: Combine

    def log_probs(self, hidden: Tensor, weight: Tensor, rows: slice) -> Tensor:
        log_sums, target_logits = self._statistics(_fp32_logits(hidden[rows], weight), rows)
        return target_logits - log_sums

    def d_logits(self, hidden: Tensor, weight: Tensor, rows: slice, d_log_probs: Tensor) -> tuple[Tensor, Tensor]:
        logits = _fp32_logits(hidden[rows], weight)
        log_sums, _ = self._statistics(logits, rows)
        columns, is_local = self._columns(rows, len(weight))
        d_logits = logits.sub_(log_sums[:, :1]).exp_().mul_(-d_log_probs.sum(dim=1, keepdim=True))
        d_logits.scatter_add_(1, columns, d_log_probs * is_local)
        return d_logits.to(hidden.dtype), torch.ones_like(log_sums[:, :1])

    def _columns(self, rows: slice, vocabulary: int) -> tuple[Tensor, Tensor]:
        columns = self.targets[rows].clamp(0, vocabulary - 1)
        return columns, columns == self.targets[rows]

    def _statistics(self, logits: Tensor, rows: slice) -> Tensor:
        """[2, rows, k], of the whole vocabulary."""
        columns, is_local = self._columns(rows, logits.shape[1])
        log_sums = logits.logsumexp(dim=1, keepdim=True).expand_as(columns)
        return self.combine(torch.stack([log_sums, logits.gather(1, columns) * is_local]))


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, wanted: _OneTarget | _SeveralTargets, chunks: list[slice]
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.wanted = wanted
        ctx.chunks = chunks
        ctx.main_grad = MainGrad.of(weight)
        return torch.cat([wanted.log_probs(hidden, weight, rows) for rows in chunks])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (d_log_probs,) = incoming
        hidden, weight = ctx.saved_tensors
        hidden_trains, weight_trains, *_ = ctx.needs_input_grad
        d_hidden = torch.empty_like(hidden) if hidden_trains else None
        d_weight = None
        for rows in ctx.chunks:
            d_logits, factors = ctx.wanted.d_logits(hidden, weight, rows, d_log_probs[rows])
            if d_hidden is not None:
                d_hidden[rows] = scaled(d_logits @ weight, factors)
            if weight_trains and ctx.main_grad and len(d_logits):
                ctx.main_grad.add_product(d_logits, scaled(hidden[rows], factors))
            elif weight_trains:
                d_weight = accumulate_product(d_weight, d_logits, scaled(hidden[rows], factors), weight.dtype)
            del d_logits  # before the next chunk's are made
        return d_hidden, d_weight, None, None

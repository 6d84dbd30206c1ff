"""Dropless mixture of experts: rows sorted by expert, then one grouped matmul."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def grouped_linear(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """`rows` are sorted by expert, `counts` of each. `weight` is the experts' `[outputs, inputs]`, stacked by rows."""
    weights = weight.unflatten(0, (len(counts), -1))
    aligned = weights.shape[1] % 8 == 0 and weights.shape[2] % 8 == 0
    if rows.is_cuda and rows.dtype == torch.bfloat16 and aligned and len(rows):
        return F.grouped_mm(rows, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))
    return _one_by_one(rows, weights, counts)


@torch.compiler.disable
def _one_by_one(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """An expert without rows runs too, so that it stays in the graph."""
    return torch.cat([F.linear(own, weight) for own, weight in zip(rows.split(counts.tolist()), weights, strict=True)])


def sorting(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The permutation that sorts these keys, and the one that undoes it."""
    order = keys.argsort(stable=True)
    return order, torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))


def permute(rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """`rows[order]`. Knowing the inverse, its backward pass is a gather too, and needs no atomic additions."""
    return _Permute.apply(rows, order, inverse)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, *ctx.saved_tensors), None, None

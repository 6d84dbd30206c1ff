"""Looking tokens up. On a GPU, later packs add to their own rows of the table's gradient, and make no whole one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.kernels.main_grad import MainGrad


def embedding_lookup(ids: Tensor, table: Tensor, padding: int | None) -> Tensor:
    """The `padding` token's row gets no gradient."""
    return _LookUp.apply(ids, table, padding) if table.is_cuda and table.is_leaf else F.embedding(ids, table, padding)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, padding: int | None) -> Tensor:
        ctx.ids, ctx.table, ctx.padding = ids, table, -1 if padding is None else padding % len(table)
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor | None, None]:
        ids, table = ctx.ids, ctx.table
        so_far = joins.total if (joins := MainGrad.of(table)) else table.grad
        if so_far is None or so_far.dtype != torch.float32:
            return None, torch.ops.aten.embedding_dense_backward(dy, ids, len(table), ctx.padding, False), None
        so_far.index_add_(0, ids, dy * (ids != ctx.padding).float()[:, None])
        return None, None, None

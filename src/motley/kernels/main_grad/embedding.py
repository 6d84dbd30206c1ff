"""An embedding lookup. On a GPU, packs after the first add to their tokens' rows of the table's gradient in place.

torch's own backward pass would make a gradient of the whole table for every pack.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.kernels.main_grad import MainGrad

NO_PADDING = -1  # as torch's backward operator spells it


def embedding_lookup(ids: Tensor, table: Tensor, padding_idx: int | None) -> Tensor:
    """`table[ids]`. The row `padding_idx` gets no gradient."""
    if table.is_cuda and table.is_leaf:
        return _EmbeddingLookup.apply(ids, table, padding_idx)
    return F.embedding(ids, table, padding_idx)


class _EmbeddingLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, padding_idx: int | None) -> Tensor:
        ctx.ids = ids
        ctx.table = table
        ctx.padding_idx = NO_PADDING if padding_idx is None else padding_idx % len(table)
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor | None, None]:
        main_grad = MainGrad.of(ctx.table)
        if main_grad and main_grad.total is None and not main_grad.single_pack:
            main_grad.total = torch.zeros_like(ctx.table, dtype=torch.float32)
        accumulated = main_grad.total if main_grad else ctx.table.grad
        if accumulated is None or accumulated.dtype != torch.float32:
            d_table = torch.ops.aten.embedding_dense_backward(dy, ctx.ids, len(ctx.table), ctx.padding_idx, False)
            return None, d_table, None
        accumulated.index_add_(0, ctx.ids, dy * (ctx.ids != ctx.padding_idx).float()[:, None])
        return None, None, None

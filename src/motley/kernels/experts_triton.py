# mypy: disable-error-code="no-untyped-def"
"""Spreading each token's row to its experts' places. A program takes a token, so its row is read once."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _spread(
    rows, places, weights, answers, out, d_weights, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < WIDTH
    row = tl.load(rows + token * WIDTH + column, inside, 0.0)
    for choice in tl.static_range(TOP_K):
        cells, own = tl.load(places + token * TOP_K + choice) * WIDTH + column, row
        if weights is not None:
            answer = tl.load(answers + cells, inside, 0.0).to(tl.float32)
            tl.store(d_weights + token * TOP_K + choice, tl.sum(answer * row.to(tl.float32)))
            own = (row.to(tl.float32) * tl.load(weights + token * TOP_K + choice)).to(row.dtype)
        tl.store(out + cells, own, inside)


def spread(rows: Tensor, places: Tensor, weights: Tensor | None, answers: Tensor | None) -> tuple[Tensor, Tensor]:
    (tokens, top_k), width = places.shape, rows.shape[1]
    out, d_weights = rows.new_empty((tokens * top_k, width)), rows.new_empty(places.shape, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    _spread[(tokens,)](rows, places, weights, answers, out, d_weights, top_k, width, block, num_warps=warps)
    return out, d_weights

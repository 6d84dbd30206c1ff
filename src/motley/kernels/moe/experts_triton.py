# mypy: disable-error-code="no-untyped-def"
"""Choosing each token's experts, and spreading its row to their places."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["tokens"])
def _best(scores, choices, tokens, TOP_K: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))[None, :]
    free = (token < tokens) & (expert < EXPERTS)
    own = tl.load(scores + token * EXPERTS + expert, free)
    own = tl.where(own == own, own, float("inf"))  # so a token whose scores are not numbers has its choices too
    for choice in tl.static_range(TOP_K):
        highest = tl.max(tl.where(free, own, -float("inf")), 1, keep_dims=True)
        chosen = tl.min(tl.where(free & (own == highest), expert, EXPERTS), 1, keep_dims=True)
        tl.store(choices + token * TOP_K + choice, chosen, token < tokens)
        free &= expert != chosen


def top_k_experts(scores: Tensor, count: int, block: int) -> Tensor:
    (tokens, experts), choices = scores.shape, scores.new_empty((len(scores), count), dtype=torch.int64)
    rows = block // triton.next_power_of_2(experts)
    _best[(triton.cdiv(tokens, rows),)](scores, choices, tokens, count, experts, rows)
    return choices


@triton.jit
def _spread(
    rows, places, weights, answers, out, d_weights, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """A program takes a token, so its row is read once."""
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

# mypy: disable-error-code="no-untyped-def"
"""Kernels that choose each token's experts, and copy its row to them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

ELEMENTS_PER_WARP = 512


@triton.jit(do_not_specialize=["tokens"])
def _top_k_kernel(
    scores_ptr, choices_ptr, tokens, TOP_K: tl.constexpr, EXPERTS: tl.constexpr, BLOCK_TOKENS: tl.constexpr
):
    """Among equal scores, the expert with the lowest index is chosen first."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))[None, :]
    available = (token < tokens) & (expert < EXPERTS)
    scores = tl.load(scores_ptr + token * EXPERTS + expert, mask=available)
    scores = tl.where(scores == scores, scores, float("inf"))  # so that a token with NaN scores has valid choices too
    for choice in tl.static_range(TOP_K):
        highest = tl.max(tl.where(available, scores, -float("inf")), 1, keep_dims=True)
        chosen = tl.min(tl.where(available & (scores == highest), expert, EXPERTS), 1, keep_dims=True)
        tl.store(choices_ptr + token * TOP_K + choice, chosen, mask=token < tokens)
        available &= expert != chosen


def top_k_experts(scores: Tensor, top_k: int, scores_per_program: int) -> Tensor:
    tokens, experts = scores.shape
    choices = scores.new_empty((tokens, top_k), dtype=torch.int64)
    block_tokens = scores_per_program // triton.next_power_of_2(experts)
    _top_k_kernel[(triton.cdiv(tokens, block_tokens),)](
        scores, choices, tokens, TOP_K=top_k, EXPERTS=experts, BLOCK_TOKENS=block_tokens
    )
    return choices


@triton.jit
def _scatter_to_experts_kernel(
    rows_ptr, positions_ptr, weights_ptr, expert_outputs_ptr, out_ptr, d_weights_ptr,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one token, so that its row is read once."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    row = tl.load(rows_ptr + token * WIDTH + columns, mask=mask, other=0.0)
    for choice in tl.static_range(TOP_K):
        offsets = tl.load(positions_ptr + token * TOP_K + choice) * WIDTH + columns
        out = row
        if weights_ptr is not None:
            expert_output = tl.load(expert_outputs_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
            tl.store(d_weights_ptr + token * TOP_K + choice, tl.sum(expert_output * row.to(tl.float32)))
            weight = tl.load(weights_ptr + token * TOP_K + choice)
            out = (row.to(tl.float32) * weight).to(row.dtype)
        tl.store(out_ptr + offsets, out, mask=mask)


def scatter_to_experts(
    rows: Tensor, positions: Tensor, weights: Tensor | None, expert_outputs: Tensor | None
) -> tuple[Tensor, Tensor]:
    tokens, top_k = positions.shape
    width = rows.shape[1]
    out = rows.new_empty((tokens * top_k, width))
    d_weights = rows.new_empty(positions.shape, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    num_warps = min(max(block // ELEMENTS_PER_WARP, 1), 16)
    _scatter_to_experts_kernel[(tokens,)](
        rows, positions, weights, expert_outputs, out, d_weights,
        TOP_K=top_k, WIDTH=width, BLOCK=block, num_warps=num_warps,
    )  # fmt: skip
    return out, d_weights

# mypy: disable-error-code="no-untyped-def"
"""Kernels that choose each token's experts, copy its row to them, and sum their results."""

from typing import Any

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
    _scatter_to_experts_kernel[(tokens,)](
        rows, positions, weights, expert_outputs, out, d_weights, TOP_K=top_k, **_row_config(width)
    )
    return out, d_weights


@triton.jit(do_not_specialize=["length"])
def _spread_rows_kernel(
    rows_ptr, places_ptr, buffer_ptr, length, CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    values = tl.load(rows_ptr + row * WIDTH + columns, mask=columns < WIDTH)
    for choice in tl.static_range(CHOICES):
        place = tl.load(places_ptr + row * CHOICES + choice).to(tl.int64)
        tl.store(buffer_ptr + place * WIDTH + columns, values, mask=(columns < WIDTH) & (place < length))


def spread_rows(rows: Tensor, places: Tensor, length: int) -> Tensor:
    buffer = rows.new_empty((length, rows.shape[1]))
    _spread_rows_kernel[(len(rows),)](rows, places, buffer, length, places.shape[1], **_row_config(rows.shape[1]))
    return buffer


@triton.jit(do_not_specialize=["length"])
def _collect_rows_kernel(
    buffer_ptr, places_ptr, weights_ptr, out_ptr, length,
    CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOICES):
        place = tl.load(places_ptr + row * CHOICES + choice).to(tl.int64)
        mask = (columns < WIDTH) & (place < length)
        term = tl.load(buffer_ptr + place * WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
        if weights_ptr is not None:
            term *= tl.load(weights_ptr + row * CHOICES + choice)
        total += term
    tl.store(out_ptr + row * WIDTH + columns, total.to(out_ptr.dtype.element_ty), mask=columns < WIDTH)


def collect_rows(buffer: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    out = buffer.new_empty((len(places), buffer.shape[1]))
    config = _row_config(buffer.shape[1])
    _collect_rows_kernel[(len(places),)](buffer, places, weights, out, len(buffer), places.shape[1], **config)
    return out


@triton.jit
def _weighted_activation_backward_kernel(
    d_products_ptr, gates_ptr, products_ptr, weights_ptr, d_weights_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """With gates the activation is SwiGLU, as `mlp/gated.py` saves it. Without them it is a squared ReLU."""
    row = tl.program_id(0).to(tl.int64)
    mask = tl.arange(0, BLOCK) < WIDTH
    offsets = row * WIDTH + tl.arange(0, BLOCK)
    d_product = tl.load(d_products_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    product = tl.load(products_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    if gates_ptr is not None:
        gate = tl.load(gates_ptr + offsets, mask=mask, other=1.0).to(tl.float32)
    weight = tl.load(weights_ptr + row)
    tl.store(d_weights_ptr + row, tl.sum(d_product * product))
    tl.store(products_ptr + offsets, (product * weight).to(tl.bfloat16), mask=mask)

    d_product *= weight
    if gates_ptr is None:
        d_up = d_product * 2 * tl.sqrt(product)
    else:
        sigmoid = tl.sigmoid(gate)
        d_gate = d_product * (product / gate + product * (1 - sigmoid))  # `product / gate` is `sigmoid × up`
        tl.store(gates_ptr + offsets, d_gate.to(tl.bfloat16), mask=mask)
        d_up = d_product * gate * sigmoid
    tl.store(d_products_ptr + offsets, d_up.to(tl.bfloat16), mask=mask)


def weighted_activation_backward(d_products: Tensor, gates: Tensor | None, products: Tensor, weights: Tensor) -> Tensor:
    """Returns the gradient of each row's weight, and works in place on the rest.

    `d_products` becomes the gradient of `up`, `gates` become their own gradient, and `products` are weighted.
    """
    d_weights = torch.empty_like(weights)
    config = _row_config(products.shape[1])
    _weighted_activation_backward_kernel[(len(products),)](d_products, gates, products, weights, d_weights, **config)
    return d_weights


def _row_config(width: int) -> dict[str, Any]:
    """For a kernel whose programs each take a whole row."""
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // ELEMENTS_PER_WARP, 1), 16)}

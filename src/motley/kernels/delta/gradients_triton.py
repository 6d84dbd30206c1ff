# mypy: disable-error-code="no-untyped-def, annotation-unchecked"
"""The gradients of the delta rule's queries, keys, decays and betas. Once the walks are done, each chunk stands alone.

A query reads the state; a key reads it, to predict its value, and writes to it. The gradient of each of these three
roles is first taken with the vector's norm held fixed. Its dot product with the vector is then the gradient of the log
of any factor on that role: of the decay up to a read, of the decay from a write on, and of beta.

What a pair of tokens gives the reader's decay, it takes from the writer's. Both sides round that pair's product alike,
so the two cancel exactly, and a head that forgets at once gets no noise for a gradient.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from motley.kernels.delta.chunks_triton import (
    BETA,
    CHUNK,
    CHUNK_DECAY,
    DIM,
    K_FACTOR,
    K_FROM_START,
    K_TO_END,
    LOG2_DECAY,
    Q_FACTOR,
    Q_FROM_START,
    block_ptrs,
    factor_ptrs,
    load_tokens,
    read_tile,
    store_tokens,
)

CONFIG: dict[str, Any] = {"BLOCK_V": 32, "num_warps": 4, "num_stages": 3}


@triton.jit
def _load_by_value(ptr, slot, channel, BLOCK_V: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.load(block_ptrs(ptr + (slot * DIM + channel) * COLUMNS, COLUMNS, BLOCK_V, COLUMNS))


@triton.jit
def _weighted_pairs(products, factors_ptr, slot, IS_KEY: tl.constexpr, WRITERS_FIRST: tl.constexpr):
    """`products` of [readers, writers], or the other way round, times each pair's decay and factors."""
    READER_AXIS: tl.constexpr = 0 if WRITERS_FIRST else 1
    WRITER_AXIS: tl.constexpr = 1 - READER_AXIS
    index = tl.arange(0, CHUNK)
    g = tl.load(factor_ptrs(factors_ptr, slot, LOG2_DECAY))
    k_factor = tl.load(factor_ptrs(factors_ptr, slot, K_FACTOR))
    writer_factor = k_factor * tl.load(factor_ptrs(factors_ptr, slot, BETA))
    if IS_KEY:  # it reads before it writes, and its prediction is subtracted
        reader_factor = -k_factor
        is_seen = index.expand_dims(READER_AXIS) > index.expand_dims(WRITER_AXIS)
    else:
        reader_factor = tl.load(factor_ptrs(factors_ptr, slot, Q_FACTOR))
        is_seen = index.expand_dims(READER_AXIS) >= index.expand_dims(WRITER_AXIS)
    decays = tl.exp2(g.expand_dims(READER_AXIS) - g.expand_dims(WRITER_AXIS))
    weighted = products * decays * reader_factor.expand_dims(READER_AXIS) * writer_factor.expand_dims(WRITER_AXIS)
    return tl.where(is_seen, weighted, 0.0)


@triton.jit
def _read_gradient(
    d_read_ptr, k_ptr, states_ptr, errors_ptr, factors_ptr, slot, token, tokens_left,
    IS_KEY: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Of a query, from dy; or of a key, from dv."""
    gradient = tl.zeros((CHUNK, DIM), tl.float32)
    products = tl.zeros((CHUNK, CHUNK), tl.float32)
    for channel in range(0, DIM, BLOCK_V):
        d_read = load_tokens(d_read_ptr + channel, token, tokens_left, HEADS * DIM, BLOCK_V)
        gradient = tl.dot(d_read, _load_by_value(states_ptr, slot, channel, BLOCK_V, DIM), gradient)
        products = tl.dot(d_read, _load_by_value(errors_ptr, slot, channel, BLOCK_V, CHUNK), products)
    if IS_KEY:
        gradient *= -tl.load(factor_ptrs(factors_ptr, slot, K_FROM_START))[:, None]
    else:
        gradient *= tl.load(factor_ptrs(factors_ptr, slot, Q_FROM_START))[:, None]
    k = load_tokens(k_ptr, token, tokens_left, KEY_HEADS * DIM, DIM)
    return tl.dot(_weighted_pairs(products, factors_ptr, slot, IS_KEY, False).to(k.dtype), k, gradient)


@triton.jit
def _write_gradient(
    dy_ptr, dv_ptr, q_ptr, k_ptr, d_states_ptr, errors_ptr, factors_ptr, slot, token, tokens_left,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Of a key. Also returns what the next state gives the log of the decay that all keys' writes undergo."""
    gradient = tl.zeros((CHUNK, DIM), tl.float32)
    with_dy = tl.zeros((CHUNK, CHUNK), tl.float32)
    with_dv = tl.zeros((CHUNK, CHUNK), tl.float32)
    for channel in range(0, DIM, BLOCK_V):
        errors = tl.trans(_load_by_value(errors_ptr, slot, channel, BLOCK_V, CHUNK))
        dy = load_tokens(dy_ptr + channel, token, tokens_left, HEADS * DIM, BLOCK_V)
        dv = load_tokens(dv_ptr + channel, token, tokens_left, HEADS * DIM, BLOCK_V)
        gradient = tl.dot(errors, _load_by_value(d_states_ptr, slot, channel, BLOCK_V, DIM), gradient)
        with_dy = tl.dot(errors, tl.trans(dy), with_dy)
        with_dv = tl.dot(errors, tl.trans(dv), with_dv)
    dtype: tl.constexpr = k_ptr.dtype.element_ty
    for_queries = _weighted_pairs(with_dy, factors_ptr, slot, False, True).to(dtype)
    for_keys = _weighted_pairs(with_dv, factors_ptr, slot, True, True).to(dtype)

    k = load_tokens(k_ptr, token, tokens_left, KEY_HEADS * DIM, DIM)
    gradient *= tl.load(factor_ptrs(factors_ptr, slot, K_TO_END))[:, None]
    from_next_state = tl.sum(tl.sum(gradient * k, 1))
    gradient = tl.dot(for_keys, k, gradient)
    q = load_tokens(q_ptr, token, tokens_left, KEY_HEADS * DIM, DIM)
    return tl.dot(for_queries, q, gradient), from_next_state


@triton.jit
def _chunk_decay_gradient(states_ptr, d_states_ptr, factors_ptr, slot):
    """Of the log of the decay from the entering state to the next."""
    ROWS: tl.constexpr = 32
    products = tl.zeros((ROWS, DIM), tl.float32)
    for channel in tl.static_range(0, DIM, ROWS):
        state = _load_by_value(states_ptr, slot, channel, ROWS, DIM).to(tl.float32)
        products += state * _load_by_value(d_states_ptr, slot, channel, ROWS, DIM)
    return tl.sum(products) * tl.max(tl.load(factor_ptrs(factors_ptr, slot, CHUNK_DECAY)))


@triton.jit
def _store_through_norm(dx_ptr, x_ptr, gradient, along, inverse_norm, token, tokens_left, KEY_HEADS: tl.constexpr):
    """Takes out the gradient's part along `x`, which the norm undoes. `along` is their dot product."""
    x = load_tokens(x_ptr, token, tokens_left, KEY_HEADS * DIM, DIM)
    dx = gradient - x * (along * inverse_norm * inverse_norm)[:, None]
    store_tokens(dx_ptr, token, tokens_left, dx, KEY_HEADS * DIM)


@triton.jit
def _delta_gradients_kernel(
    dy_ptr, dv_ptr, q_ptr, k_ptr, states_ptr, d_states_ptr, errors_ptr, factors_ptr,
    dq_ptr, dk_ptr, d_log_decay_ptr, d_beta_ptr, tiles_ptr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Two programs take one chunk of one key head: one its queries, one its keys. Each has a share of `d_log_decay`."""
    is_for_keys = tl.program_id(0) % 2
    key_head = tl.program_id(0) // 2 % KEY_HEADS
    tile = tl.program_id(0) // (2 * KEY_HEADS)
    token, tokens_left = read_tile(tiles_ptr, tile)
    GROUP_SIZE: tl.constexpr = HEADS // KEY_HEADS
    first_slot = tile.to(tl.int64) * HEADS
    q_ptr += key_head * DIM
    k_ptr += key_head * DIM
    mask = tl.arange(0, CHUNK) < tokens_left
    rows = (token + tl.arange(0, CHUNK)) * HEADS

    total = tl.zeros((CHUNK, DIM), tl.float32)
    along = tl.zeros((CHUNK,), tl.float32)
    if is_for_keys:
        for head in range(key_head * GROUP_SIZE, (key_head + 1) * GROUP_SIZE):
            slot = first_slot + head
            gradient, from_next_state = _write_gradient(
                dy_ptr + head * DIM, dv_ptr + head * DIM, q_ptr, k_ptr, d_states_ptr, errors_ptr, factors_ptr,
                slot, token, tokens_left, KEY_HEADS, HEADS, BLOCK_V,
            )  # fmt: skip
            along_write = tl.sum(gradient * load_tokens(k_ptr, token, tokens_left, KEY_HEADS * DIM, DIM), 1)
            total += gradient
            tl.store(d_beta_ptr + rows + head, along_write / tl.load(factor_ptrs(factors_ptr, slot, BETA)), mask=mask)

            gradient = _read_gradient(
                dv_ptr + head * DIM, k_ptr, states_ptr, errors_ptr, factors_ptr,
                slot, token, tokens_left, True, KEY_HEADS, HEADS, BLOCK_V,
            )  # fmt: skip
            along_read = tl.sum(gradient * load_tokens(k_ptr, token, tokens_left, KEY_HEADS * DIM, DIM), 1)
            total += gradient
            along += along_read + along_write
            d_log_decay = tl.cumsum(along_read - along_write, 0, reverse=True) + from_next_state
            tl.store(d_log_decay_ptr + 2 * (rows + head), d_log_decay, mask=mask)
        k_factor = tl.load(factor_ptrs(factors_ptr, first_slot + key_head * GROUP_SIZE, K_FACTOR))
        _store_through_norm(dk_ptr + key_head * DIM, k_ptr, total, along, k_factor, token, tokens_left, KEY_HEADS)
    else:
        for head in range(key_head * GROUP_SIZE, (key_head + 1) * GROUP_SIZE):
            slot = first_slot + head
            from_chunk_decay = _chunk_decay_gradient(states_ptr, d_states_ptr, factors_ptr, slot)
            gradient = _read_gradient(
                dy_ptr + head * DIM, k_ptr, states_ptr, errors_ptr, factors_ptr,
                slot, token, tokens_left, False, KEY_HEADS, HEADS, BLOCK_V,
            )  # fmt: skip
            along_read = tl.sum(gradient * load_tokens(q_ptr, token, tokens_left, KEY_HEADS * DIM, DIM), 1)
            total += gradient
            along += along_read
            d_log_decay = tl.cumsum(along_read, 0, reverse=True) + from_chunk_decay
            tl.store(d_log_decay_ptr + 2 * (rows + head) + 1, d_log_decay, mask=mask)
        q_factor = tl.load(factor_ptrs(factors_ptr, first_slot + key_head * GROUP_SIZE, Q_FACTOR)) * DIM**0.5
        _store_through_norm(dq_ptr + key_head * DIM, q_ptr, total, along, q_factor, token, tokens_left, KEY_HEADS)


def gradients(
    dy: Tensor, dv: Tensor, q: Tensor, k: Tensor, states: Tensor, d_states: Tensor, errors: Tensor, factors: Tensor,
    tiles: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns dq, dk, d_log_decay and d_beta."""
    tokens, heads, _ = dy.shape
    key_heads = k.shape[1]
    dq = torch.empty_like(q)
    dk = torch.empty_like(k)
    d_log_decay_shares = factors.new_empty((tokens, heads, 2))
    d_beta = factors.new_empty((tokens, heads))
    _delta_gradients_kernel[(2 * len(tiles) * key_heads,)](
        dy, dv, q, k, states, d_states, errors, factors, dq, dk, d_log_decay_shares, d_beta, tiles,
        KEY_HEADS=key_heads, HEADS=heads, **CONFIG,
    )  # fmt: skip
    return dq, dk, d_log_decay_shares.sum(2), d_beta

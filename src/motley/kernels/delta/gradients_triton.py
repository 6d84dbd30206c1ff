# mypy: disable-error-code="no-untyped-def, annotation-unchecked"
"""The gradients of the delta rule's queries, keys, decays and betas. Once the walks are done, each chunk stands alone.

A query reads the state; a key reads it, to predict its value, and writes to it. The gradient of each of these three
roles is first taken with the vector's norm held fixed. Its dot product with the vector is then the gradient of the log
of any factor on that role: of the decay up to a read, of the decay from a write on, and of beta.

What a pair of tokens gives the reader's decay, it takes from the writer's. Both come from one rounded matrix of pairs,
so the two cancel exactly, and a head that forgets at once gets no noise for a gradient.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from motley.kernels.delta.blocks_triton import by_slot, by_token, load_block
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
    factor_ptrs,
    read_tile,
    store_tokens,
)
from motley.kernels.triton_operator import on_hopper

# On Hopper there is a stage for each block of values, and one more, so no buffer is refilled while a matmul reads it.
HOPPER_CONFIG: dict[str, Any] = {"BLOCK_V": 64, "num_warps": 8, "num_stages": 3}
OTHER_CONFIG: dict[str, Any] = {"BLOCK_V": 16, "num_warps": 8, "num_stages": 2, "maxnreg": 255}


@triton.jit
def _products_over_values(
    dy_blocks, dv_blocks, states_blocks, d_states_blocks, errors_blocks, slot, token, column, BLOCK_V: tl.constexpr
):
    """What the states give the three roles, what the pairs of a reader and a writer give, and `state · d_state`."""
    d_query = tl.zeros((CHUNK, DIM), tl.float32)
    d_read = tl.zeros((CHUNK, DIM), tl.float32)
    d_write = tl.zeros((CHUNK, DIM), tl.float32)
    query_pairs = tl.zeros((CHUNK, CHUNK), tl.float32)
    key_pairs = tl.zeros((CHUNK, CHUNK), tl.float32)
    THREADS: tl.constexpr = 256
    state_products = tl.zeros((THREADS,), tl.float32)
    for channel in range(0, DIM, BLOCK_V):
        dy = load_block(dy_blocks, token, column + channel)
        dv = load_block(dv_blocks, token, column + channel)
        state = load_block(states_blocks, slot * DIM + channel)
        d_state = load_block(d_states_blocks, slot * DIM + channel)
        errors = load_block(errors_blocks, slot * DIM + channel)
        d_query = tl.dot(dy, state, d_query)
        d_read = tl.dot(dv, state, d_read)
        d_write = tl.dot(tl.trans(errors), d_state, d_write)
        query_pairs = tl.dot(dy, errors, query_pairs)
        key_pairs = tl.dot(dv, errors, key_pairs)
        by_thread = (state.to(tl.float32) * d_state).reshape(THREADS, BLOCK_V * DIM // THREADS, can_reorder=True)
        state_products += tl.sum(by_thread, 1)
    return d_query, d_read, d_write, query_pairs, key_pairs, tl.sum(state_products)


@triton.jit
def _head_gradients(
    dy_blocks, dv_blocks, q, k, states_blocks, d_states_blocks, errors_blocks, factors_ptr, slot, token, column,
    BLOCK_V: tl.constexpr,
):  # fmt: skip
    """One head's dq, dk, d_log_decay and d_beta."""
    q_factor = tl.load(factor_ptrs(factors_ptr, slot, Q_FACTOR))
    k_factor = tl.load(factor_ptrs(factors_ptr, slot, K_FACTOR))
    beta = tl.load(factor_ptrs(factors_ptr, slot, BETA))
    g = tl.load(factor_ptrs(factors_ptr, slot, LOG2_DECAY))
    q_from_start = tl.load(factor_ptrs(factors_ptr, slot, Q_FROM_START))
    k_from_start = tl.load(factor_ptrs(factors_ptr, slot, K_FROM_START))
    k_to_end = tl.load(factor_ptrs(factors_ptr, slot, K_TO_END))
    chunk_decay = tl.load(factor_ptrs(factors_ptr, slot, CHUNK_DECAY))
    d_query, d_read, d_write, query_pairs, key_pairs, d_chunk_decay = _products_over_values(
        dy_blocks, dv_blocks, states_blocks, d_states_blocks, errors_blocks, slot, token, column, BLOCK_V
    )

    reader = tl.arange(0, CHUNK)[:, None]
    writer = tl.arange(0, CHUNK)[None, :]
    weights = tl.exp2(g[:, None] - g[None, :]) * (beta * k_factor)[None, :]
    query_pairs = tl.where(reader >= writer, query_pairs * weights * q_factor[:, None], 0.0).to(k.dtype)
    key_pairs = tl.where(reader > writer, key_pairs * weights * k_factor[:, None], 0.0).to(k.dtype)

    # A key's prediction is subtracted. Were one matmul added to another, Triton would run both twice over.
    d_write *= k_to_end[:, None]
    from_next_state = tl.sum(tl.sum(d_write * k, 1)) + d_chunk_decay * chunk_decay
    d_query = tl.dot(query_pairs, k, d_query * q_from_start[:, None])
    d_read = -tl.dot(key_pairs, k, d_read * k_from_start[:, None])
    d_write = tl.dot(tl.trans(query_pairs), q, d_write) - tl.dot(tl.trans(key_pairs), k)

    along_query = tl.sum(d_query * q, 1)
    along_read = tl.sum(d_read * k, 1)
    along_write = tl.sum(d_write * k, 1)
    d_log_decay = tl.cumsum(along_query + along_read - along_write, 0, reverse=True) + from_next_state

    # The norm undoes any change along a vector itself.
    dq = d_query - q * (along_query * q_factor * q_factor * DIM)[:, None]
    dk = d_read + d_write - k * ((along_read + along_write) * k_factor * k_factor)[:, None]
    return dq, dk, d_log_decay, along_write / beta


@triton.jit
def _delta_gradients_kernel(
    dy_blocks, dv_blocks, q_blocks, k_blocks, states_blocks, d_states_blocks, errors_blocks, factors_ptr,
    dq_ptr, dk_ptr, d_log_decay_ptr, d_beta_ptr, tiles_ptr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """A program takes one chunk of one key head, with all heads that share it."""
    key_head = tl.program_id(0) % KEY_HEADS
    tile = tl.program_id(0) // KEY_HEADS
    token, tokens_left = read_tile(tiles_ptr, tile)
    mask = tl.arange(0, CHUNK) < tokens_left
    rows = (token.to(tl.int64) + tl.arange(0, CHUNK)) * HEADS

    GROUP_SIZE: tl.constexpr = HEADS // KEY_HEADS
    dq = tl.zeros((CHUNK, DIM), dq_ptr.dtype.element_ty)
    dk = tl.zeros((CHUNK, DIM), dk_ptr.dtype.element_ty)
    for head in tl.range(key_head * GROUP_SIZE, (key_head + 1) * GROUP_SIZE, disable_licm=True):
        q = load_block(q_blocks, token, key_head * DIM)  # anew for each head, since registers are short
        k = load_block(k_blocks, token, key_head * DIM)
        head_dq, head_dk, d_log_decay, d_beta = _head_gradients(
            dy_blocks, dv_blocks, q, k, states_blocks, d_states_blocks, errors_blocks, factors_ptr,
            tile * HEADS + head, token, head * DIM, BLOCK_V,
        )  # fmt: skip
        dq = (dq + head_dq).to(k.dtype)
        dk = (dk + head_dk).to(k.dtype)
        tl.store(d_log_decay_ptr + rows + head, d_log_decay, mask=mask)
        tl.store(d_beta_ptr + rows + head, d_beta, mask=mask)
    store_tokens(dq_ptr + key_head * DIM, token, tokens_left, dq, KEY_HEADS * DIM)
    store_tokens(dk_ptr + key_head * DIM, token, tokens_left, dk, KEY_HEADS * DIM)


def gradients(
    dy: Tensor, dv: Tensor, q: Tensor, k: Tensor, states: Tensor, d_states: Tensor, errors: Tensor, factors: Tensor,
    tiles: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns dq, dk, d_log_decay and d_beta."""
    tokens, heads, _ = dy.shape
    key_heads = k.shape[1]
    config = HOPPER_CONFIG if on_hopper() else OTHER_CONFIG
    block_v = config["BLOCK_V"]
    dq = torch.empty_like(q)
    dk = torch.empty_like(k)
    d_log_decay = factors.new_empty((tokens, heads))
    d_beta = factors.new_empty((tokens, heads))
    _delta_gradients_kernel[(len(tiles) * key_heads,)](
        by_token(dy, block_v), by_token(dv, block_v), by_token(q), by_token(k),
        by_slot(states, block_v), by_slot(d_states, block_v), by_slot(errors, block_v), factors,
        dq, dk, d_log_decay, d_beta, tiles, KEY_HEADS=key_heads, HEADS=heads, **config,
    )  # fmt: skip
    return dq, dk, d_log_decay, d_beta

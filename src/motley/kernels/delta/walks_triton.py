# mypy: disable-error-code="no-untyped-def"
"""The delta rule's walks along a document, chunk by chunk: forward with the state, and back with its gradient.

Each channel of the values has a recurrence of its own, so a program takes BLOCK_V of one head's. All it computes is
transposed, as [values, keys] or [values, tokens]: a matmul's result is then the next one's left operand, and stays in
registers. `chunks_triton.py` has the formulas.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from motley.kernels.delta.blocks_triton import by_slot, by_token, load_block, store_block
from motley.kernels.delta.chunks_triton import (
    CHUNK,
    CHUNK_DECAY,
    DIM,
    K_FROM_START,
    K_TO_END,
    Q_FROM_START,
    Chunks,
    factor_ptrs,
    read_tile,
    store_tokens,
)
from motley.kernels.triton_operator import on_hopper

BLOCK_V = CHUNK  # so that a row of factors can also run along a program's channels
VALUE_BLOCKS = tl.constexpr(DIM.value // BLOCK_V.value)
HOPPER_STAGES = 3
OTHER_STAGES = 2  # which fit the shared memory of consumer cards


@triton.jit
def _locate(program, first_tiles_ptr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr):
    """A program's document's first tile, its head, its first channel in that, and its key head's first column."""
    first_tile = tl.load(first_tiles_ptr + program // (VALUE_BLOCKS * HEADS))
    head = program // VALUE_BLOCKS % HEADS
    return first_tile, head, program % VALUE_BLOCKS * BLOCK_V, head // (HEADS // KEY_HEADS) * DIM


@triton.jit
def _walk_forward(
    program, q_blocks, k_blocks, v_blocks, inverses_blocks, scores_blocks, factors_ptr, y_ptr,
    states_blocks, errors_blocks, tiles_ptr, first_tiles_ptr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Stores the result; or, without `y_ptr`, each chunk's entering state and its errors."""
    first_tile, head, channel, key_column = _locate(program, first_tiles_ptr, KEY_HEADS, HEADS)
    doc_start, doc_length = read_tile(tiles_ptr, first_tile)
    state = tl.zeros((BLOCK_V, DIM), tl.float32)
    for chunk in tl.range(0, tl.cdiv(doc_length, CHUNK), num_stages=STAGES):
        slot = (first_tile - chunk) * HEADS + head
        token = doc_start + chunk * CHUNK
        k = load_block(k_blocks, token, key_column)
        v = load_block(v_blocks, token, head * DIM + channel)
        inverse = load_block(inverses_blocks, slot * CHUNK)
        if y_ptr is not None:
            q = load_block(q_blocks, token, key_column)
            scores = load_block(scores_blocks, slot * CHUNK)
            q_from_start = tl.load(factor_ptrs(factors_ptr, slot, Q_FROM_START))[None, :]
        k_from_start = tl.load(factor_ptrs(factors_ptr, slot, K_FROM_START))[None, :]
        k_to_end = tl.load(factor_ptrs(factors_ptr, slot, K_TO_END))[None, :]
        chunk_decay = tl.load(factor_ptrs(factors_ptr, slot, CHUNK_DECAY))[:, None]

        entering = state.to(k.dtype)
        if y_ptr is None:
            store_block(states_blocks, slot * DIM + channel, entering)
        predicted = tl.dot(entering, tl.trans(k)) * k_from_start
        errors = tl.dot((tl.trans(v) - predicted).to(k.dtype), tl.trans(inverse))
        if y_ptr is None:
            store_block(errors_blocks, slot * DIM + channel, errors.to(k.dtype))
        else:
            y = tl.dot(entering, tl.trans(q)) * q_from_start
            y = tl.dot(errors.to(k.dtype), tl.trans(scores), y).to(k.dtype)
        state = tl.dot((errors * k_to_end).to(k.dtype), k, state * chunk_decay)
        if y_ptr is not None:
            store_tokens(y_ptr + head * DIM + channel, token, doc_length - chunk * CHUNK, tl.trans(y), HEADS * DIM)


@triton.jit
def _walk_back(
    program, dy_blocks, q_blocks, k_blocks, inverses_blocks, scores_blocks, factors_ptr, dv_ptr, d_states_blocks,
    tiles_ptr, first_tiles_ptr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Stores dv, and the gradient of the state that leaves each chunk."""
    first_tile, head, channel, key_column = _locate(program, first_tiles_ptr, KEY_HEADS, HEADS)
    doc_start, doc_length = read_tile(tiles_ptr, first_tile)
    chunks = tl.cdiv(doc_length, CHUNK)
    d_state = tl.zeros((BLOCK_V, DIM), tl.float32)
    for step in tl.range(0, chunks, num_stages=STAGES):
        chunk = chunks - 1 - step
        slot = (first_tile - chunk) * HEADS + head
        token = doc_start + chunk * CHUNK
        q = load_block(q_blocks, token, key_column)
        k = load_block(k_blocks, token, key_column)
        dy = tl.trans(load_block(dy_blocks, token, head * DIM + channel))
        inverse = load_block(inverses_blocks, slot * CHUNK)
        scores = load_block(scores_blocks, slot * CHUNK)
        q_from_start = tl.load(factor_ptrs(factors_ptr, slot, Q_FROM_START))[None, :]
        k_from_start = tl.load(factor_ptrs(factors_ptr, slot, K_FROM_START))[None, :]
        k_to_end = tl.load(factor_ptrs(factors_ptr, slot, K_TO_END))[None, :]
        chunk_decay = tl.load(factor_ptrs(factors_ptr, slot, CHUNK_DECAY))[:, None]

        d_leaving = d_state.to(k.dtype)
        store_block(d_states_blocks, slot * DIM + channel, d_leaving)
        d_errors = tl.dot(dy, scores, tl.dot(d_leaving, tl.trans(k)) * k_to_end)
        dv = tl.dot(d_errors.to(k.dtype), inverse)
        d_state = tl.dot((dy * q_from_start).to(k.dtype), q, d_state * chunk_decay)
        d_state = tl.dot((-dv * k_from_start).to(k.dtype), k, d_state)
        tokens_left = doc_length - chunk * CHUNK
        store_tokens(dv_ptr + head * DIM + channel, token, tokens_left, tl.trans(dv.to(k.dtype)), HEADS * DIM)


@triton.jit
def _delta_forward_kernel(
    q_blocks, k_blocks, v_blocks, inverses_blocks, scores_blocks, factors_ptr, y_ptr, tiles_ptr, first_tiles_ptr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    _walk_forward(
        tl.program_id(0), q_blocks, k_blocks, v_blocks, inverses_blocks, scores_blocks, factors_ptr, y_ptr,
        None, None, tiles_ptr, first_tiles_ptr, KEY_HEADS, HEADS, STAGES,
    )  # fmt: skip


@triton.jit
def _delta_both_walks_kernel(
    dy_blocks, q_blocks, k_blocks, v_blocks, inverses_blocks, scores_blocks, factors_ptr,
    states_blocks, errors_blocks, dv_ptr, d_states_blocks, tiles_ptr, first_tiles_ptr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Neither walk needs the other. Side by side, they fill a GPU on which one long document leaves room."""
    program = tl.program_id(0) // 2
    if tl.program_id(0) % 2:
        _walk_forward(
            program, q_blocks, k_blocks, v_blocks, inverses_blocks, scores_blocks, factors_ptr, None,
            states_blocks, errors_blocks, tiles_ptr, first_tiles_ptr, KEY_HEADS, HEADS, STAGES,
        )  # fmt: skip
    else:
        _walk_back(
            program, dy_blocks, q_blocks, k_blocks, inverses_blocks, scores_blocks, factors_ptr, dv_ptr,
            d_states_blocks, tiles_ptr, first_tiles_ptr, KEY_HEADS, HEADS, STAGES,
        )  # fmt: skip


def _stages() -> int:
    return HOPPER_STAGES if on_hopper() else OTHER_STAGES


def forward(q: Tensor, k: Tensor, v: Tensor, chunks: Chunks, y: Tensor, tiles: Tensor, first_tiles: Tensor) -> None:
    """Fills `y`."""
    heads = v.shape[1]
    block_v = BLOCK_V.value
    _delta_forward_kernel[(len(first_tiles) * heads * VALUE_BLOCKS.value,)](
        by_token(q), by_token(k), by_token(v, block_v), by_slot(chunks.inverses), by_slot(chunks.scores),
        chunks.factors, y, tiles, first_tiles, KEY_HEADS=k.shape[1], HEADS=heads, STAGES=_stages(),
    )  # fmt: skip


def backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, chunks: Chunks, tiles: Tensor, first_tiles: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the states, the errors, dv and the states' gradients. All but dv are by tile and head, and transposed."""
    heads = v.shape[1]
    block_v = BLOCK_V.value
    states = v.new_empty((len(tiles), heads, DIM.value, DIM.value))
    errors = v.new_empty((len(tiles), heads, DIM.value, CHUNK.value))
    dv = torch.empty_like(v)
    d_states = torch.empty_like(states)
    _delta_both_walks_kernel[(2 * len(first_tiles) * heads * VALUE_BLOCKS.value,)](
        by_token(dy, block_v), by_token(q), by_token(k), by_token(v, block_v),
        by_slot(chunks.inverses), by_slot(chunks.scores), chunks.factors,
        by_slot(states, block_v), by_slot(errors, block_v), dv, by_slot(d_states, block_v), tiles, first_tiles,
        KEY_HEADS=k.shape[1], HEADS=heads, STAGES=_stages(),
    )  # fmt: skip
    return states, errors, dv, d_states

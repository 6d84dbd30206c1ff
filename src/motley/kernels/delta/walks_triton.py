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

from motley.kernels.delta.chunks_triton import (
    CHUNK,
    CHUNK_DECAY,
    DIM,
    K_FROM_START,
    K_TO_END,
    Q_FROM_START,
    Chunks,
    block_ptrs,
    factor_ptrs,
    load_tokens,
    read_tile,
    square_ptrs,
    store_tokens,
)
from motley.kernels.triton_operator import on_hopper

BLOCK_V = CHUNK  # so a row of factors can also run along the values
VALUE_BLOCKS = tl.constexpr(DIM // BLOCK_V)
HOPPER_STAGES = 3
OTHER_STAGES = 2  # which fit the shared memory of consumer cards


@triton.jit
def _locate(program, first_tiles_ptr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr):
    """A program's document's first tile, its head, its first channel in that, and its key head's first column."""
    first_tile = tl.load(first_tiles_ptr + program // (VALUE_BLOCKS * HEADS))
    head = program // VALUE_BLOCKS % HEADS
    return first_tile, head, program % VALUE_BLOCKS * BLOCK_V, head // (HEADS // KEY_HEADS) * DIM


@triton.jit
def _by_value_ptrs(ptr, slot, channel, COLUMNS: tl.constexpr):
    """A program's rows of a chunk's [values, COLUMNS]."""
    return block_ptrs(ptr + (slot * DIM + channel) * COLUMNS, COLUMNS, BLOCK_V, COLUMNS)


@triton.jit
def _walk_forward(
    program, q_ptr, k_ptr, v_ptr, inverses_ptr, scores_ptr, factors_ptr, y_ptr, states_ptr, errors_ptr,
    tiles_ptr, first_tiles_ptr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Stores the result; or, without `y_ptr`, each chunk's entering state and its errors."""
    first_tile, head, channel, key_column = _locate(program, first_tiles_ptr, KEY_HEADS, HEADS)
    doc_start, doc_length = read_tile(tiles_ptr, first_tile)
    state = tl.zeros((BLOCK_V, DIM), tl.float32)
    for chunk in tl.range(0, tl.cdiv(doc_length, CHUNK), num_stages=STAGES):
        slot = (first_tile - chunk).to(tl.int64) * HEADS + head
        token = doc_start + chunk * CHUNK
        tokens_left = doc_length - chunk * CHUNK
        k = load_tokens(k_ptr + key_column, token, tokens_left, KEY_HEADS * DIM, DIM)
        v = load_tokens(v_ptr + head * DIM + channel, token, tokens_left, HEADS * DIM, BLOCK_V)
        inverse = tl.load(square_ptrs(inverses_ptr, slot))

        entering = state.to(k.dtype)
        predicted = tl.dot(entering, tl.trans(k)) * tl.load(factor_ptrs(factors_ptr, slot, K_FROM_START))[None, :]
        errors = tl.dot((tl.trans(v) - predicted).to(k.dtype), tl.trans(inverse))
        if y_ptr is None:
            tl.store(_by_value_ptrs(states_ptr, slot, channel, DIM), entering)
            tl.store(_by_value_ptrs(errors_ptr, slot, channel, CHUNK), errors.to(k.dtype))
        else:
            q = load_tokens(q_ptr + key_column, token, tokens_left, KEY_HEADS * DIM, DIM)
            y = tl.dot(entering, tl.trans(q)) * tl.load(factor_ptrs(factors_ptr, slot, Q_FROM_START))[None, :]
            y = tl.dot(errors.to(k.dtype), tl.trans(tl.load(square_ptrs(scores_ptr, slot))), y)
            store_tokens(y_ptr + head * DIM + channel, token, tokens_left, tl.trans(y.to(k.dtype)), HEADS * DIM)

        written = errors * tl.load(factor_ptrs(factors_ptr, slot, K_TO_END))[None, :]
        state *= tl.load(factor_ptrs(factors_ptr, slot, CHUNK_DECAY))[:, None]
        state = tl.dot(written.to(k.dtype), k, state)


@triton.jit
def _walk_back(
    program, dy_ptr, q_ptr, k_ptr, inverses_ptr, scores_ptr, factors_ptr, dv_ptr, d_states_ptr,
    tiles_ptr, first_tiles_ptr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Stores dv, and the gradient of the state that leaves each chunk."""
    first_tile, head, channel, key_column = _locate(program, first_tiles_ptr, KEY_HEADS, HEADS)
    doc_start, doc_length = read_tile(tiles_ptr, first_tile)
    chunks = tl.cdiv(doc_length, CHUNK)
    d_state = tl.zeros((BLOCK_V, DIM), tl.float32)
    for step in tl.range(0, chunks, num_stages=STAGES):
        chunk = chunks - 1 - step
        slot = (first_tile - chunk).to(tl.int64) * HEADS + head
        token = doc_start + chunk * CHUNK
        tokens_left = doc_length - chunk * CHUNK
        q = load_tokens(q_ptr + key_column, token, tokens_left, KEY_HEADS * DIM, DIM)
        k = load_tokens(k_ptr + key_column, token, tokens_left, KEY_HEADS * DIM, DIM)
        dy = tl.trans(load_tokens(dy_ptr + head * DIM + channel, token, tokens_left, HEADS * DIM, BLOCK_V))

        d_leaving = d_state.to(k.dtype)
        tl.store(_by_value_ptrs(d_states_ptr, slot, channel, DIM), d_leaving)
        d_errors = tl.dot(d_leaving, tl.trans(k)) * tl.load(factor_ptrs(factors_ptr, slot, K_TO_END))[None, :]
        d_errors = tl.dot(dy, tl.load(square_ptrs(scores_ptr, slot)), d_errors)
        dv = tl.dot(d_errors.to(k.dtype), tl.load(square_ptrs(inverses_ptr, slot)))
        store_tokens(dv_ptr + head * DIM + channel, token, tokens_left, tl.trans(dv.to(k.dtype)), HEADS * DIM)

        from_y = dy * tl.load(factor_ptrs(factors_ptr, slot, Q_FROM_START))[None, :]
        from_prediction = -dv * tl.load(factor_ptrs(factors_ptr, slot, K_FROM_START))[None, :]
        d_state *= tl.load(factor_ptrs(factors_ptr, slot, CHUNK_DECAY))[:, None]
        d_state = tl.dot(from_y.to(k.dtype), q, d_state)
        d_state = tl.dot(from_prediction.to(k.dtype), k, d_state)


@triton.jit
def _delta_forward_kernel(
    q_ptr, k_ptr, v_ptr, inverses_ptr, scores_ptr, factors_ptr, y_ptr, tiles_ptr, first_tiles_ptr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    _walk_forward(
        tl.program_id(0), q_ptr, k_ptr, v_ptr, inverses_ptr, scores_ptr, factors_ptr, y_ptr, None, None,
        tiles_ptr, first_tiles_ptr, KEY_HEADS, HEADS, STAGES,
    )  # fmt: skip


@triton.jit
def _delta_both_walks_kernel(
    dy_ptr, q_ptr, k_ptr, v_ptr, inverses_ptr, scores_ptr, factors_ptr, states_ptr, errors_ptr, dv_ptr, d_states_ptr,
    tiles_ptr, first_tiles_ptr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Neither walk needs the other. Side by side, they fill a GPU on which one long document leaves room."""
    program = tl.program_id(0) // 2
    if tl.program_id(0) % 2:
        _walk_forward(
            program, q_ptr, k_ptr, v_ptr, inverses_ptr, scores_ptr, factors_ptr, None, states_ptr, errors_ptr,
            tiles_ptr, first_tiles_ptr, KEY_HEADS, HEADS, STAGES,
        )  # fmt: skip
    else:
        _walk_back(
            program, dy_ptr, q_ptr, k_ptr, inverses_ptr, scores_ptr, factors_ptr, dv_ptr, d_states_ptr,
            tiles_ptr, first_tiles_ptr, KEY_HEADS, HEADS, STAGES,
        )  # fmt: skip


def _stages() -> int:
    return HOPPER_STAGES if on_hopper() else OTHER_STAGES


def forward(q: Tensor, k: Tensor, v: Tensor, chunks: Chunks, y: Tensor, tiles: Tensor, first_tiles: Tensor) -> None:
    """Fills `y`."""
    heads = v.shape[1]
    _delta_forward_kernel[(len(first_tiles) * heads * VALUE_BLOCKS.value,)](
        q, k, v, *chunks, y, tiles, first_tiles, KEY_HEADS=k.shape[1], HEADS=heads, STAGES=_stages()
    )


def backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, chunks: Chunks, tiles: Tensor, first_tiles: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the states, the errors, dv and the states' gradients. All but dv are by tile and head, and transposed."""
    heads = v.shape[1]
    states = v.new_empty((len(tiles), heads, DIM.value, DIM.value))
    errors = v.new_empty((len(tiles), heads, DIM.value, CHUNK.value))
    dv = torch.empty_like(v)
    d_states = torch.empty_like(states)
    _delta_both_walks_kernel[(2 * len(first_tiles) * heads * VALUE_BLOCKS.value,)](
        dy, q, k, v, *chunks, states, errors, dv, d_states, tiles, first_tiles,
        KEY_HEADS=k.shape[1], HEADS=heads, STAGES=_stages(),
    )  # fmt: skip
    return states, errors, dv, d_states

# mypy: disable-error-code="no-untyped-def"
"""The delta rule in chunks: the form that all its kernels share, and what each chunk needs before the states are known.

A chunk is one of `Documents.tiles`, so none spans two documents. With `q` and `k` normalised, `g` the running sum of
the log decays in a chunk, and `S` the state that enters it:

    weights = exp(g[i] − g[j]) × beta[j]                     for a target i and a source j ≤ i
    inverse = (1 + (k @ k.T) × weights for j < i)⁻¹
    errors  = inverse @ (v − exp(g) × k @ S)                 how far each value lies from what the state predicts
    y       = exp(g) × q @ S + scores @ errors               with scores = (q @ k.T) × weights
    next S  = exp(g[-1]) × S + k.T @ (weights[-1] × errors)

`q` and `k` enter the matmuls as they come. Their norms are part of each token's *factors*, which stay in fp32 and are 0
past a document's end.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from motley.kernels.delta.blocks_triton import by_slot, by_token, load_block, store_block
from motley.kernels.delta.constants import NORM_EPS, TRITON_FACTORS, TRITON_HEAD_DIM
from motley.kernels.documents import TILE_TOKENS
from motley.kernels.triton_operator import on_hopper

CHUNK = tl.constexpr(TILE_TOKENS)
DIM = tl.constexpr(TRITON_HEAD_DIM)
EPS = tl.constexpr(NORM_EPS)
LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST_LOG_DECAY = tl.constexpr(-40.0)  # nothing outlasts it, and a lower one would swamp the rest in a running sum
LOWEST_BETA = tl.constexpr(1e-15)  # the backward pass divides by beta
HOPPER_CONFIG: dict[str, Any] = {"num_warps": 4, "maxnreg": 128}  # so four programs share a multiprocessor

# The rows of a chunk's factors.
Q_FACTOR = tl.constexpr(0)  # normalises and scales a query
K_FACTOR = tl.constexpr(1)  # normalises a key
BETA = tl.constexpr(2)
LOG2_DECAY = tl.constexpr(3)  # g, to base 2
Q_FROM_START = tl.constexpr(4)  # for a query that reads the entering state
K_FROM_START = tl.constexpr(5)  # for a key that reads it
K_TO_END = tl.constexpr(6)  # for a key that writes to the next state
CHUNK_DECAY = tl.constexpr(7)  # exp(g[-1]), in every column
FACTORS = tl.constexpr(TRITON_FACTORS)


class Chunks(NamedTuple):
    """Each is by tile and head."""

    inverses: Tensor  # [CHUNK, CHUNK]
    scores: Tensor  # [CHUNK, CHUNK]
    factors: Tensor  # [FACTORS, CHUNK]


@triton.jit
def read_tile(tiles_ptr, tile):
    """The tile's first token, and how many tokens its document has from there on."""
    doc_start = tl.load(tiles_ptr + 4 * tile)
    doc_length = tl.load(tiles_ptr + 4 * tile + 1)
    offset = tl.load(tiles_ptr + 4 * tile + 2)
    return doc_start + offset, doc_length - offset


@triton.jit
def store_tokens(ptr, token, tokens_left, rows, WIDTH: tl.constexpr):
    """Into a matrix of [tokens, WIDTH], from the column at `ptr` on, and no further than the document's end."""
    index = tl.arange(0, CHUNK)[:, None]
    ptrs = ptr + token.to(tl.int64) * WIDTH + (index * WIDTH + tl.arange(0, rows.shape[1])[None, :])
    tl.store(ptrs, rows, mask=index < tokens_left)


@triton.jit
def factor_ptrs(factors_ptr, slot, ROW: tl.constexpr):
    """A `slot` counts tiles and, within them, heads."""
    return factors_ptr + (slot.to(tl.int64) * FACTORS + ROW) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def _inverse_norms(products, mask):
    """Of vectors, from their products with each other."""
    index = tl.arange(0, CHUNK)
    squares = tl.sum(tl.where(index[:, None] == index[None, :], products, 0.0), 1)
    return tl.where(mask, tl.rsqrt(squares + EPS), 0.0)


@triton.jit
def _inverse_of_one_plus(lower):
    """`(1 + lower)⁻¹` by forward substitution on blocks, which double in size from one step to the next.

    Two blocks on the diagonal with the inverses X and Y, and L between them, have `−Y @ L @ X` there in the inverse.
    All entries lie within ±1, so the matmuls take fp16, which is eight times as precise as the bf16 that is stored.
    """
    differing_bits = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(differing_bits == 0, 1.0, tl.where(differing_bits == 1, -lower, 0.0))
    negated = (-lower).to(tl.float16)
    for level in tl.static_range(1, 6):  # CHUNK is 2⁶
        blocks = inverse.to(tl.float16)
        between = tl.dot(tl.dot(blocks, negated).to(tl.float16), blocks)
        inverse = tl.where(differing_bits >> level == 1, between, inverse)
    return inverse


@triton.jit
def _delta_prepare_kernel(
    q_blocks, k_blocks, log_decay_ptr, beta_ptr, inverses_blocks, scores_blocks, factors_ptr, tiles_ptr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """A program takes one chunk of one head."""
    slot = tl.program_id(0)
    head = slot % HEADS
    token, tokens_left = read_tile(tiles_ptr, slot // HEADS)
    index = tl.arange(0, CHUNK)
    mask = index < tokens_left
    offsets = (token.to(tl.int64) + index) * HEADS + head
    log_decay = tl.load(log_decay_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    beta = tl.load(beta_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    q = load_block(q_blocks, token, head // (HEADS // KEY_HEADS) * DIM)
    k = load_block(k_blocks, token, head // (HEADS // KEY_HEADS) * DIM)

    beta = tl.maximum(beta, LOWEST_BETA, propagate_nan=tl.PropagateNan.ALL)
    g = tl.cumsum(tl.maximum(log_decay, LOWEST_LOG_DECAY, propagate_nan=tl.PropagateNan.ALL) * LOG2_E, 0)
    last_g = tl.sum(tl.where(index == CHUNK - 1, g, 0.0))
    q_factor = _inverse_norms(tl.dot(q, tl.trans(q)), mask) * DIM**-0.5
    kk = tl.dot(k, tl.trans(k))
    k_factor = _inverse_norms(kk, mask)
    tl.store(factor_ptrs(factors_ptr, slot, Q_FACTOR), q_factor)
    tl.store(factor_ptrs(factors_ptr, slot, K_FACTOR), k_factor)
    tl.store(factor_ptrs(factors_ptr, slot, BETA), beta)
    tl.store(factor_ptrs(factors_ptr, slot, LOG2_DECAY), g)
    tl.store(factor_ptrs(factors_ptr, slot, Q_FROM_START), q_factor * tl.exp2(g))
    tl.store(factor_ptrs(factors_ptr, slot, K_FROM_START), k_factor * tl.exp2(g))
    tl.store(factor_ptrs(factors_ptr, slot, K_TO_END), beta * k_factor * tl.exp2(last_g - g))
    tl.store(factor_ptrs(factors_ptr, slot, CHUNK_DECAY), tl.exp2(last_g))

    weights = tl.exp2(g[:, None] - g[None, :]) * (beta * k_factor)[None, :]
    scores = tl.where(index[:, None] >= index[None, :], tl.dot(q, tl.trans(k)) * weights * q_factor[:, None], 0.0)
    store_block(scores_blocks, slot * CHUNK, scores.to(q.dtype))
    lower = tl.where(index[:, None] > index[None, :], kk * weights * k_factor[:, None], 0.0)
    store_block(inverses_blocks, slot * CHUNK, _inverse_of_one_plus(lower).to(q.dtype))


def prepare(q: Tensor, k: Tensor, log_decay: Tensor, beta: Tensor, tiles: Tensor, chunks: Chunks) -> None:
    """Fills `chunks`."""
    heads = beta.shape[1]
    _delta_prepare_kernel[(len(tiles) * heads,)](
        by_token(q), by_token(k), log_decay, beta, by_slot(chunks.inverses), by_slot(chunks.scores), chunks.factors,
        tiles, KEY_HEADS=q.shape[1], HEADS=heads, **(HOPPER_CONFIG if on_hopper() else {}),
    )  # fmt: skip

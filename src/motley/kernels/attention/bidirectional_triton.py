# mypy: disable-error-code="no-untyped-def, assignment, annotation-unchecked"
"""FlashAttention for the encoders on Hopper, in which a token sees its whole document.

It is laid out as `attention_triton.py`, whose names it shares, and differs in two ways that suit narrow heads.

With heads of 64, the softmax takes as long as the matmuls. So the forward pass keeps no running maximum: it subtracts
the maximum of a row's first block from all its scores. bf16 has the range of fp32, so the probabilities lose nothing by
being large. Where they come near overflow, the tile is recomputed with the true maximum.

Triton's blocks are powers of 2, and heads of 72 or 80 would be padded to 128. So a head is held as a tuple of *parts*:
its first MAIN channels, and then, if it has more, TAIL further ones.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from motley.kernels.attention.attention_triton import (
    LOG2_E,
    new_row_stats,
    padded_doc_start,
    store_row_stats,
    this_programs_tile,
)
from motley.kernels.documents import TILE_TOKENS, WIDE_TILE_TOKENS
from motley.kernels.matmul_hopper import split_columns

MAIN = tl.constexpr(64)
TAIL = tl.constexpr(16)
MAX_ROW_SUM = tl.constexpr(2.0**60)  # of probabilities. It leaves as much room again for the values that they weigh
FORWARD_CONFIG: dict[str, Any] = {"BLOCK_M": WIDE_TILE_TOKENS, "BLOCK_N": 64, "num_warps": 4, "num_stages": 3}
# With no more registers than that, two programs share a multiprocessor.
DQ_CONFIG: dict[str, Any] = {
    "BLOCK_M": WIDE_TILE_TOKENS,
    "BLOCK_N": 64,
    "num_warps": 8,
    "num_stages": 3,
    "maxnreg": 128,
}
DKDV_CONFIG: dict[str, Any] = {"BLOCK_N": TILE_TOKENS, "BLOCK_M": 64, "num_warps": 4, "num_stages": 3}


@triton.jit
def _head_ptrs(ptr, token_stride, doc_start, positions, head, HEAD_DIM: tl.constexpr):
    """[positions, 1]: where one head begins in each of these rows of a document."""
    return ptr + (doc_start.to(tl.int64) + positions[:, None]) * token_stride + head * HEAD_DIM


@triton.jit
def _load_parts(ptrs, row_mask, HEAD_DIM: tl.constexpr):
    """The operand that a program holds. Its tail ends in zeros, which cancel what `_stream_parts` reads too much."""
    main = tl.load(ptrs + tl.arange(0, MAIN)[None, :], mask=row_mask[:, None], other=0.0)
    if HEAD_DIM > MAIN:
        channels = MAIN + tl.arange(0, TAIL)[None, :]
        parts = (main, tl.load(ptrs + channels, mask=row_mask[:, None] & (channels < HEAD_DIM), other=0.0))
    else:
        parts = (main,)
    return parts


@triton.jit
def _store_parts(ptrs, parts, factor, row_mask, HEAD_DIM: tl.constexpr):
    tl.store(ptrs + tl.arange(0, MAIN)[None, :], (parts[0] * factor).to(tl.bfloat16), mask=row_mask[:, None])
    if HEAD_DIM > MAIN:
        channels = MAIN + tl.arange(0, TAIL)[None, :]
        tl.store(ptrs + channels, (parts[1] * factor).to(tl.bfloat16), mask=row_mask[:, None] & (channels < HEAD_DIM))


@triton.jit
def _store_rotated_back(ptrs, gradient, cos_ptr, sin_ptr, token, row_mask):
    """Takes a gradient of q or k back through their rotation, for a head without a tail. See `kernels/rotary`."""
    half: tl.constexpr = MAIN // 2
    channels = tl.arange(0, half)[None, :]
    mask = row_mask[:, None]
    cos = tl.load(cos_ptr + token[:, None] * half + channels, mask=mask, other=0.0)
    sin = tl.load(sin_ptr + (2 * token[:, None] + 1) * half + channels, mask=mask, other=0.0)
    first, second = split_columns(gradient)
    tl.store(ptrs + channels, (first * cos + second * sin).to(tl.bfloat16), mask=mask)
    tl.store(ptrs + half + channels, (second * cos - first * sin).to(tl.bfloat16), mask=mask)


@triton.jit
def _stream_parts(desc, tail_desc, row, column):
    """A block of the other operand. Its tail may reach into the next head."""
    parts = (desc.load([row, column]),)
    if tail_desc is not None:
        parts = (parts[0], tail_desc.load([row, column + MAIN]))
    return parts


@triton.jit
def _zero_parts(ROWS: tl.constexpr, HEAD_DIM: tl.constexpr):
    if HEAD_DIM > MAIN:
        parts = (tl.zeros((ROWS, MAIN), tl.float32), tl.zeros((ROWS, TAIL), tl.float32))
    else:
        parts = (tl.zeros((ROWS, MAIN), tl.float32),)
    return parts


@triton.jit
def _row_products(a, b):
    """`a @ b.T`, summed over the parts."""
    products = tl.dot(a[0], tl.trans(b[0]))
    if len(a) > 1:
        products = tl.dot(a[1], tl.trans(b[1]), products)
    return products


@triton.jit
def _add_weighted(acc, weights, rows):
    """`acc + weights @ rows`, part by part."""
    weights = weights.to(tl.bfloat16)
    if len(acc) > 1:
        acc = (tl.dot(weights, rows[0], acc[0]), tl.dot(weights, rows[1], acc[1]))
    else:
        acc = (tl.dot(weights, rows[0], acc[0]),)
    return acc


@triton.jit
def _scores(q, k, keys_left):
    """`q @ k.T`, in which the keys past the document's end have minus infinity."""
    qk = _row_products(q, k)
    if keys_left < qk.shape[1]:
        qk = tl.where(tl.arange(0, qk.shape[1])[None, :] < keys_left, qk, -float("inf"))
    return qk


@triton.jit
def _softmax_sums(
    q, k_desc, k_tail_desc, v_desc, v_tail_desc, m_i, qk_scale, doc_start, doc_length, column,
    HEAD_DIM: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The sums of `exp(score - m_i)` over a document's keys: times their values, and alone."""
    acc = _zero_parts(m_i.shape[0], HEAD_DIM)
    l_i = tl.zeros_like(m_i)
    for start_n in tl.range(0, doc_length, BLOCK_N):
        qk = _scores(q, _stream_parts(k_desc, k_tail_desc, doc_start + start_n, column), doc_length - start_n)
        p = tl.exp2(qk * qk_scale - m_i[:, None])
        l_i += tl.sum(p, 1)
        acc = _add_weighted(acc, p, _stream_parts(v_desc, v_tail_desc, doc_start + start_n, column))
    return acc, l_i


@triton.jit(do_not_specialize=["tokens"])
def _bidirectional_forward_kernel(
    q_ptr, q_stride, k_desc, k_tail_desc, v_desc, v_tail_desc, out_ptr, lse_ptr, tiles_ptr, sm_scale, tokens,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    head, doc_start, doc_length, start_m = this_programs_tile(tiles_ptr, HEADS)
    column = head * HEAD_DIM
    offs_m = start_m + tl.arange(0, BLOCK_M)
    mask_m = offs_m < doc_length
    q = _load_parts(_head_ptrs(q_ptr, q_stride, doc_start, offs_m, head, HEAD_DIM), mask_m, HEAD_DIM)
    qk_scale = sm_scale * LOG2_E

    m_i = tl.max(_scores(q, _stream_parts(k_desc, k_tail_desc, doc_start, column), doc_length), 1) * qk_scale
    acc, l_i = _softmax_sums(
        q, k_desc, k_tail_desc, v_desc, v_tail_desc, m_i, qk_scale, doc_start, doc_length, column, HEAD_DIM, BLOCK_N
    )
    if tl.max(l_i) > MAX_ROW_SUM:
        for start_n in tl.range(BLOCK_N, doc_length, BLOCK_N, num_stages=1):
            qk = _scores(q, _stream_parts(k_desc, k_tail_desc, doc_start + start_n, column), doc_length - start_n)
            m_i = tl.maximum(m_i, tl.max(qk, 1) * qk_scale)
        acc, l_i = _softmax_sums(
            q, k_desc, k_tail_desc, v_desc, v_tail_desc, m_i, qk_scale, doc_start, doc_length, column, HEAD_DIM, BLOCK_N
        )

    out_ptrs = _head_ptrs(out_ptr, HEADS * HEAD_DIM, doc_start, offs_m, head, HEAD_DIM)
    _store_parts(out_ptrs, acc, 1 / l_i[:, None], mask_m, HEAD_DIM)
    tl.store(lse_ptr + head * tokens + doc_start + offs_m, m_i + tl.log2(l_i), mask=mask_m)


@triton.jit(do_not_specialize=["tokens"])
def _bidirectional_dq_kernel(
    q_ptr, q_stride, k_desc, k_tail_desc, v_desc, v_tail_desc, out_ptr, d_out_ptr, lse_ptr,
    stats_ptr, stats_stride, dq_ptr, cos_ptr, sin_ptr, tiles_ptr, sm_scale, tokens,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Besides dq, it stores each query's `delta`, the sum of `out × d_out`, for the kernel that follows.

    dq, dk and dv are the thirds of one tensor.
    """
    head, doc_start, doc_length, start_m = this_programs_tile(tiles_ptr, HEADS)
    column = head * HEAD_DIM
    offs_m = start_m + tl.arange(0, BLOCK_M)
    mask_m = offs_m < doc_length
    width: tl.constexpr = HEADS * HEAD_DIM
    q = _load_parts(_head_ptrs(q_ptr, q_stride, doc_start, offs_m, head, HEAD_DIM), mask_m, HEAD_DIM)
    d_out = _load_parts(_head_ptrs(d_out_ptr, width, doc_start, offs_m, head, HEAD_DIM), mask_m, HEAD_DIM)
    out = _load_parts(_head_ptrs(out_ptr, width, doc_start, offs_m, head, HEAD_DIM), mask_m, HEAD_DIM)
    delta = tl.zeros((BLOCK_M,), tl.float32)
    for part in tl.static_range(len(out)):
        delta += tl.sum(out[part].to(tl.float32) * d_out[part].to(tl.float32), 1)
    lse = tl.load(lse_ptr + head * tokens + doc_start + offs_m, mask=mask_m, other=0.0)
    store_row_stats(stats_ptr, stats_stride, tiles_ptr, head, offs_m, doc_length, lse, delta, HEADS)

    dq = _zero_parts(BLOCK_M, HEAD_DIM)
    for start_n in tl.range(0, doc_length, BLOCK_N):
        k = _stream_parts(k_desc, k_tail_desc, doc_start + start_n, column)
        p = tl.exp2(_scores(q, k, doc_length - start_n) * (sm_scale * LOG2_E) - lse[:, None])
        dp = _row_products(d_out, _stream_parts(v_desc, v_tail_desc, doc_start + start_n, column))
        dq = _add_weighted(dq, p * (dp - delta[:, None]), k)

    dq_ptrs = _head_ptrs(dq_ptr, 3 * width, doc_start, offs_m, head, HEAD_DIM)
    if cos_ptr is None:
        _store_parts(dq_ptrs, dq, sm_scale, mask_m, HEAD_DIM)
    else:
        _store_rotated_back(dq_ptrs, dq[0] * sm_scale, cos_ptr, sin_ptr, doc_start + offs_m, mask_m)


@triton.jit
def _bidirectional_dkdv_kernel(
    q_desc, q_tail_desc, k_ptr, k_stride, v_ptr, v_stride, d_out_desc, d_out_tail_desc, stats_desc,
    dk_ptr, dv_ptr, cos_ptr, sin_ptr, tiles_ptr, sm_scale,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Its blocks are transposed: [keys, queries]."""
    head, doc_start, doc_length, start_n = this_programs_tile(tiles_ptr, HEADS)
    column = head * HEAD_DIM
    offs_n = start_n + tl.arange(0, BLOCK_N)
    mask_n = offs_n < doc_length
    k = _load_parts(_head_ptrs(k_ptr, k_stride, doc_start, offs_n, head, HEAD_DIM), mask_n, HEAD_DIM)
    v = _load_parts(_head_ptrs(v_ptr, v_stride, doc_start, offs_n, head, HEAD_DIM), mask_n, HEAD_DIM)

    dk = _zero_parts(BLOCK_N, HEAD_DIM)
    dv = _zero_parts(BLOCK_N, HEAD_DIM)
    stats_start = padded_doc_start(tiles_ptr, HEADS)
    for start_m in tl.range(0, doc_length, BLOCK_M):
        q = _stream_parts(q_desc, q_tail_desc, doc_start + start_m, column)
        d_out = _stream_parts(d_out_desc, d_out_tail_desc, doc_start + start_m, column)
        lse = stats_desc.load([2 * head, stats_start + start_m])
        delta = stats_desc.load([2 * head + 1, stats_start + start_m])
        pT = tl.exp2(_row_products(k, q) * (sm_scale * LOG2_E) - lse)
        dv = _add_weighted(dv, pT, d_out)
        dk = _add_weighted(dk, pT * (_row_products(v, d_out) - delta), q)

    width: tl.constexpr = HEADS * HEAD_DIM
    _store_parts(_head_ptrs(dv_ptr, 3 * width, doc_start, offs_n, head, HEAD_DIM), dv, 1.0, mask_n, HEAD_DIM)
    dk_ptrs = _head_ptrs(dk_ptr, 3 * width, doc_start, offs_n, head, HEAD_DIM)
    if cos_ptr is None:
        _store_parts(dk_ptrs, dk, sm_scale, mask_n, HEAD_DIM)
    else:
        _store_rotated_back(dk_ptrs, dk[0] * sm_scale, cos_ptr, sin_ptr, doc_start + offs_n, mask_n)


def forward(q: Tensor, k: Tensor, v: Tensor, wide_tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the result, and the log-sum-exp of each query's scores, to base 2, as [heads, tokens]."""
    tokens, heads, head_dim = q.shape
    out = q.new_empty(q.shape)
    lse = q.new_empty((heads, tokens), dtype=torch.float32)
    k_descs = _descriptors(k, FORWARD_CONFIG["BLOCK_N"])
    v_descs = _descriptors(v, FORWARD_CONFIG["BLOCK_N"])
    _bidirectional_forward_kernel[(len(wide_tiles) * heads,)](
        q, q.stride(0), *k_descs, *v_descs, out, lse, wide_tiles, head_dim**-0.5, tokens,
        HEADS=heads, HEAD_DIM=head_dim, **FORWARD_CONFIG,
    )  # fmt: skip
    return out, lse


def backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, tiles: Tensor, wide_tiles: Tensor,
    cos: Tensor | None, sin: Tensor | None,
) -> Tensor:  # fmt: skip
    """Returns dq, dk and dv as [tokens, 3, heads, head_dim]. With angles, q and k were rotated by them."""
    tokens, heads, head_dim = q.shape
    sm_scale = head_dim**-0.5
    stats = new_row_stats(q, wide_tiles)
    d_qkv = q.new_empty((tokens, 3, heads, head_dim))
    dq, dk, dv = d_qkv.unbind(1)

    k_descs = _descriptors(k, DQ_CONFIG["BLOCK_N"])
    v_descs = _descriptors(v, DQ_CONFIG["BLOCK_N"])
    _bidirectional_dq_kernel[(len(wide_tiles) * heads,)](
        q, q.stride(0), *k_descs, *v_descs, out, d_out, lse, stats, stats.stride(0), dq, cos, sin, wide_tiles,
        sm_scale, tokens, HEADS=heads, HEAD_DIM=head_dim, **DQ_CONFIG,
    )  # fmt: skip

    q_descs = _descriptors(q, DKDV_CONFIG["BLOCK_M"])
    d_out_descs = _descriptors(d_out, DKDV_CONFIG["BLOCK_M"])
    stats_desc = TensorDescriptor.from_tensor(stats, [1, DKDV_CONFIG["BLOCK_M"]])
    _bidirectional_dkdv_kernel[(len(tiles) * heads,)](
        *q_descs, k, k.stride(0), v, v.stride(0), *d_out_descs, stats_desc, dk, dv, cos, sin, tiles,
        sm_scale, HEADS=heads, HEAD_DIM=head_dim, **DKDV_CONFIG,
    )  # fmt: skip
    return d_qkv


def _descriptors(x: Tensor, block_tokens: int) -> tuple[TensorDescriptor, TensorDescriptor | None]:
    """For a head's main part, and for its tail if it has one. They view [tokens, heads, head_dim] as a matrix."""
    tokens, heads, head_dim = x.shape
    matrix = x, [tokens, heads * head_dim], [x.stride(0), 1]
    tail = TensorDescriptor(*matrix, [block_tokens, TAIL.value]) if head_dim > MAIN.value else None
    return TensorDescriptor(*matrix, [block_tokens, MAIN.value]), tail

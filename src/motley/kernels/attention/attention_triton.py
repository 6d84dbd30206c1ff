# mypy: disable-error-code="no-untyped-def"
"""FlashAttention for Hopper, causal and within the documents of a pack.

A program takes one tile of one document for one head, in the order of `Documents.tiles`. It holds its tile
and streams the other operands through TMA, which reads on past a document's end; the masks give those rows no weight.

Names follow Triton's tutorial on fused attention: `m` counts queries and `n` keys, `qk` holds scores and `p`
probabilities, `m_i` and `l_i` are a row's running maximum and sum, and `lse` is its log-sum-exp.
GROUP_SIZE of the HEADS query heads share a key/value head.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from motley.kernels.documents import TILE_TOKENS, WIDE_TILE_TOKENS

LOG2_E = tl.constexpr(math.log2(math.e))
SUM_BLOCK_ROWS = 16


class Configs(NamedTuple):
    forward: dict[str, Any]
    dq: dict[str, Any]
    dk: dict[str, Any]
    dv: dict[str, Any] | None  # None where the kernel for dk has the registers for dv too
    max_heads_per_program: int  # for dk and dv. More would write less, but balance the work worse


NARROW_HEADS = Configs(
    forward={"BLOCK_M": TILE_TOKENS, "BLOCK_N": 64, "num_warps": 4, "num_stages": 3},
    dq={"BLOCK_M": TILE_TOKENS, "BLOCK_N": 64, "num_warps": 4, "num_stages": 2},
    dk={"BLOCK_N": TILE_TOKENS, "BLOCK_M": 64, "num_warps": 4, "num_stages": 2},
    dv=None,
    max_heads_per_program=4,
)
WIDE_HEADS = Configs(
    forward={"BLOCK_M": WIDE_TILE_TOKENS, "BLOCK_N": 64, "num_warps": 8, "num_stages": 2},
    dq={"BLOCK_M": WIDE_TILE_TOKENS, "BLOCK_N": 32, "num_warps": 8, "num_stages": 3},
    dk={"BLOCK_N": WIDE_TILE_TOKENS, "BLOCK_M": 32, "num_warps": 8, "num_stages": 3},
    dv={"BLOCK_N": WIDE_TILE_TOKENS, "BLOCK_M": 64, "num_warps": 8, "num_stages": 2},
    max_heads_per_program=2,
)
CONFIGS = {64: NARROW_HEADS, 128: NARROW_HEADS, 256: WIDE_HEADS}  # by the heads' width


@triton.jit
def this_programs_tile(tiles_ptr, HEADS: tl.constexpr):
    """Returns the head, and from `Documents.tiles` the tile's document's start and length, and its offset."""
    entry_ptr = tiles_ptr + tl.program_id(0) // HEADS * 4
    head = tl.program_id(0) % HEADS
    return head, tl.load(entry_ptr), tl.load(entry_ptr + 1), tl.load(entry_ptr + 2)


@triton.jit
def padded_doc_start(tiles_ptr, HEADS: tl.constexpr):
    return tl.load(tiles_ptr + tl.program_id(0) // HEADS * 4 + 3)


@triton.jit
def store_row_stats(stats_ptr, stats_stride, tiles_ptr, head, offs_m, doc_length, lse, delta, HEADS: tl.constexpr):
    """Leaves a tile's `lse`, to base 2, and `delta` for the kernel for dk and dv. See `new_row_stats`."""
    lse_ptrs = stats_ptr + 2 * head * stats_stride + padded_doc_start(tiles_ptr, HEADS) + offs_m
    has_rows = doc_length > 0
    tl.store(lse_ptrs, tl.where(offs_m < doc_length, lse, float("inf")), mask=has_rows)
    tl.store(lse_ptrs + stats_stride, delta, mask=has_rows)


@triton.jit
def _tile_offsets(doc_start, positions, head, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr):
    """The offsets of one head's [positions, HEAD_DIM] in a tensor of [tokens, HEADS, HEAD_DIM]."""
    base = (doc_start.to(tl.int64) * HEADS + head) * HEAD_DIM
    return base + (positions[:, None] * (HEADS * HEAD_DIM) + tl.arange(0, HEAD_DIM)[None, :])


@triton.jit(do_not_specialize=["tokens"])
def _attention_forward_kernel(
    q_ptr, k_desc, v_desc, out_ptr, lse_ptr, tiles_ptr, sm_scale, tokens,
    HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    head, doc_start, doc_length, start_m = this_programs_tile(tiles_ptr, HEADS)
    offs_m = start_m + tl.arange(0, BLOCK_M)
    kv_column = head // GROUP_SIZE * HEAD_DIM
    q_offsets = _tile_offsets(doc_start, offs_m, head, HEADS, HEAD_DIM)
    mask_m = offs_m < doc_length
    q = tl.load(q_ptr + q_offsets, mask=mask_m[:, None], other=0.0)

    acc = tl.zeros((BLOCK_M, HEAD_DIM), tl.float32)
    l_i = tl.zeros((BLOCK_M,), tl.float32)
    m_i = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    qk_scale = sm_scale * LOG2_E
    for start_n in tl.range(0, tl.minimum(start_m + BLOCK_M, doc_length), BLOCK_N):
        k = k_desc.load([doc_start + start_n, kv_column])
        qk = tl.dot(q, tl.trans(k))
        if start_n + BLOCK_N > start_m:  # only a block on the diagonal needs the causal mask
            qk = tl.where(offs_m[:, None] >= start_n + tl.arange(0, BLOCK_N)[None, :], qk, -float("inf"))
        m_ij = tl.maximum(m_i, tl.max(qk, 1) * qk_scale)
        p = tl.exp2(qk * qk_scale - m_ij[:, None])
        alpha = tl.exp2(m_i - m_ij)  # rescales what was summed under the earlier maximum
        l_i = l_i * alpha + tl.sum(p, 1)
        m_i = m_ij
        acc = tl.dot(p.to(q.dtype), v_desc.load([doc_start + start_n, kv_column]), acc * alpha[:, None])

    tl.store(out_ptr + q_offsets, (acc / l_i[:, None]).to(q.dtype), mask=mask_m[:, None])
    tl.store(lse_ptr + head * tokens + doc_start + offs_m, (m_i + tl.log2(l_i)) / LOG2_E, mask=mask_m)


@triton.jit(do_not_specialize=["tokens"])
def _attention_dq_kernel(
    q_ptr, k_desc, v_desc, out_ptr, d_out_ptr, lse_ptr, stats_ptr, stats_stride, dq_ptr, tiles_ptr, sm_scale, tokens,
    HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Besides dq, it stores each query's `delta`, the sum of `out × d_out`, for the kernel that follows."""
    head, doc_start, doc_length, start_m = this_programs_tile(tiles_ptr, HEADS)
    offs_m = start_m + tl.arange(0, BLOCK_M)
    kv_column = head // GROUP_SIZE * HEAD_DIM
    q_offsets = _tile_offsets(doc_start, offs_m, head, HEADS, HEAD_DIM)
    mask_m = offs_m < doc_length
    lse_offsets = head * tokens + doc_start + offs_m
    q = tl.load(q_ptr + q_offsets, mask=mask_m[:, None], other=0.0)
    d_out = tl.load(d_out_ptr + q_offsets, mask=mask_m[:, None], other=0.0)
    out = tl.load(out_ptr + q_offsets, mask=mask_m[:, None], other=0.0)
    delta = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)
    lse = tl.load(lse_ptr + lse_offsets, mask=mask_m, other=0.0) * LOG2_E
    store_row_stats(stats_ptr, stats_stride, tiles_ptr, head, offs_m, doc_length, lse, delta, HEADS)

    dq = tl.zeros((BLOCK_M, HEAD_DIM), tl.float32)
    for start_n in tl.range(0, tl.minimum(start_m + BLOCK_M, doc_length), BLOCK_N):
        k = k_desc.load([doc_start + start_n, kv_column])
        qk = tl.dot(q, tl.trans(k))
        v = v_desc.load([doc_start + start_n, kv_column])
        dp = tl.dot(d_out, tl.trans(v))
        p = tl.exp2(qk * (sm_scale * LOG2_E) - lse[:, None])
        if start_n + BLOCK_N > start_m:
            p = tl.where(offs_m[:, None] >= start_n + tl.arange(0, BLOCK_N)[None, :], p, 0.0)
        ds = p * (dp - delta[:, None])
        dq = tl.dot(ds.to(k.dtype), k, dq)

    tl.store(dq_ptr + q_offsets, (dq * sm_scale).to(q.dtype), mask=mask_m[:, None])


@triton.jit
def _attention_dkdv_kernel(
    q_desc, k_ptr, v_ptr, d_out_desc, stats_desc, dk_ptr, dv_ptr, tiles_ptr, sm_scale,
    HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr,
):  # fmt: skip
    """The part of dk and dv from HEADS_PER_PROGRAM query heads. Its blocks are transposed: [keys, queries].

    It leaves out the one whose pointer is None.
    """
    head_block, doc_start, doc_length, tile_offset = this_programs_tile(tiles_ptr, HEADS // HEADS_PER_PROGRAM)
    # Here a document's first tile has the most work, so the offset counts back from its last tile.
    start_n = tl.maximum(doc_length - 1, 0) // BLOCK_N * BLOCK_N - tile_offset
    offs_n = start_n + tl.arange(0, BLOCK_N)
    query_blocks = tl.cdiv(doc_length - start_n, BLOCK_M)
    kv_head = head_block * HEADS_PER_PROGRAM // GROUP_SIZE
    kv_offsets = _tile_offsets(doc_start, offs_n, kv_head, HEADS // GROUP_SIZE, HEAD_DIM)
    mask_n = offs_n[:, None] < doc_length
    k = tl.load(k_ptr + kv_offsets, mask=mask_n, other=0.0)
    v = tl.load(v_ptr + kv_offsets, mask=mask_n, other=0.0)

    dk = tl.zeros((BLOCK_N, HEAD_DIM), tl.float32)
    dv = tl.zeros((BLOCK_N, HEAD_DIM), tl.float32)
    stats_start = padded_doc_start(tiles_ptr, HEADS // HEADS_PER_PROGRAM)
    for step in tl.range(0, query_blocks * HEADS_PER_PROGRAM):
        head = head_block * HEADS_PER_PROGRAM + step % HEADS_PER_PROGRAM
        start_m = start_n + step // HEADS_PER_PROGRAM * BLOCK_M
        q = q_desc.load([doc_start + start_m, head * HEAD_DIM])
        d_out = d_out_desc.load([doc_start + start_m, head * HEAD_DIM])
        offs_m = start_m + tl.arange(0, BLOCK_M)
        lse = stats_desc.load([2 * head, stats_start + start_m])
        qkT = tl.dot(k, tl.trans(q))
        pT = tl.exp2(qkT * (sm_scale * LOG2_E) - lse)
        if start_m < start_n + BLOCK_N:
            pT = tl.where(offs_n[:, None] <= offs_m[None, :], pT, 0.0)
        if dv_ptr is not None:
            dv = tl.dot(pT.to(k.dtype), d_out, dv)
        if dk_ptr is not None:
            delta = stats_desc.load([2 * head + 1, stats_start + start_m])
            dpT = tl.dot(v, tl.trans(d_out))
            dsT = pT * (dpT - delta)
            dk = tl.dot(dsT.to(k.dtype), q, dk)

    out_offsets = _tile_offsets(doc_start, offs_n, head_block, HEADS // HEADS_PER_PROGRAM, HEAD_DIM)
    if dk_ptr is not None:
        tl.store(dk_ptr + out_offsets, (dk * sm_scale).to(dk_ptr.dtype.element_ty), mask=mask_n)
    if dv_ptr is not None:
        tl.store(dv_ptr + out_offsets, dv.to(dv_ptr.dtype.element_ty), mask=mask_n)


@triton.jit(do_not_specialize=["rows"])
def _attention_sum_partials_kernel(
    partials_ptr, out_ptr, rows, PARTIALS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr
):
    """Sums [rows, PARTIALS, HEAD_DIM] over its middle axis."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    channel = tl.arange(0, HEAD_DIM)[None, :]
    acc = tl.zeros((BLOCK_ROWS, HEAD_DIM), tl.float32)
    for index in tl.static_range(PARTIALS):
        acc += tl.load(partials_ptr + (row * PARTIALS + index) * HEAD_DIM + channel, mask=row < rows).to(tl.float32)
    tl.store(out_ptr + row * HEAD_DIM + channel, acc.to(out_ptr.dtype.element_ty), mask=row < rows)


def forward(q: Tensor, k: Tensor, v: Tensor, tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the result, and the log-sum-exp of each query's scores as [heads, tokens]. Inputs are contiguous."""
    tokens, heads, head_dim = q.shape
    out = torch.empty_like(q)
    lse = q.new_empty((heads, tokens), dtype=torch.float32)
    config = CONFIGS[head_dim].forward
    k_desc = _descriptor(k, config["BLOCK_N"])
    v_desc = _descriptor(v, config["BLOCK_N"])
    _attention_forward_kernel[(len(tiles) * heads,)](
        q, k_desc, v_desc, out, lse, tiles, head_dim**-0.5, tokens,
        HEADS=heads, GROUP_SIZE=heads // k.shape[1], HEAD_DIM=head_dim, **config,
    )  # fmt: skip
    return out, lse


def backward(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, tiles: Tensor) -> list[Tensor]:
    """Returns dq, dk and dv."""
    tokens, heads, head_dim = q.shape
    kv_heads = k.shape[1]
    group_size = heads // kv_heads
    sm_scale = head_dim**-0.5
    configs = CONFIGS[head_dim]
    heads_per_program = max(count for count in range(1, configs.max_heads_per_program + 1) if group_size % count == 0)
    head_blocks = heads // heads_per_program

    stats = new_row_stats(q, tiles)
    dq = torch.empty_like(q)
    dk_partials = q.new_empty((tokens, head_blocks, head_dim))
    dv_partials = q.new_empty((tokens, head_blocks, head_dim))

    k_desc = _descriptor(k, configs.dq["BLOCK_N"])
    v_desc = _descriptor(v, configs.dq["BLOCK_N"])
    _attention_dq_kernel[(len(tiles) * heads,)](
        q, k_desc, v_desc, out, d_out, lse, stats, stats.stride(0), dq, tiles, sm_scale, tokens,
        HEADS=heads, GROUP_SIZE=group_size, HEAD_DIM=head_dim, **configs.dq,
    )  # fmt: skip

    launches: list[tuple[Tensor | None, Tensor | None, dict[str, Any]]] = [(dk_partials, dv_partials, configs.dk)]
    if configs.dv is not None:
        launches = [(dk_partials, None, configs.dk), (None, dv_partials, configs.dv)]
    for dk, dv, config in launches:
        q_desc = _descriptor(q, config["BLOCK_M"])
        d_out_desc = _descriptor(d_out, config["BLOCK_M"])
        stats_desc = TensorDescriptor.from_tensor(stats, [1, config["BLOCK_M"]])
        _attention_dkdv_kernel[(len(tiles) * head_blocks,)](
            q_desc, k, v, d_out_desc, stats_desc, dk, dv, tiles, sm_scale,
            HEADS=heads, GROUP_SIZE=group_size, HEAD_DIM=head_dim, HEADS_PER_PROGRAM=heads_per_program, **config,
        )  # fmt: skip
    del stats, stats_desc  # makes room for the sums
    return [dq, _sum_partials(dk_partials, kv_heads), _sum_partials(dv_partials, kv_heads)]


def new_row_stats(q: Tensor, tiles: Tensor) -> Tensor:
    """Room for two rows a head: its queries' `lse` and `delta`, with each document padded to whole wide tiles.

    The padding lets TMA fetch them; masked loads would nearly double the instructions in the loop for dk and dv. In it,
    `lse` is infinite, which gives the queries past a document's end a probability of 0.
    """
    return q.new_empty((2 * q.shape[1], len(tiles) * WIDE_TILE_TOKENS), dtype=torch.float32)


def _descriptor(x: Tensor, block_tokens: int) -> TensorDescriptor:
    """Views [tokens, heads, head_dim] as a matrix, from which a load takes so many tokens of one head."""
    tokens, heads, head_dim = x.shape
    return TensorDescriptor(x, [tokens, heads * head_dim], [heads * head_dim, 1], [block_tokens, head_dim])


def _sum_partials(partials: Tensor, kv_heads: int) -> Tensor:
    """Sums the parts of dk or dv that belong to one key/value head."""
    tokens, head_blocks, head_dim = partials.shape
    if head_blocks == kv_heads:
        return partials
    out = partials.new_empty((tokens, kv_heads, head_dim))
    rows = tokens * kv_heads
    _attention_sum_partials_kernel[(triton.cdiv(rows, SUM_BLOCK_ROWS),)](
        partials, out, rows, PARTIALS=head_blocks // kv_heads, HEAD_DIM=head_dim, BLOCK_ROWS=SUM_BLOCK_ROWS
    )
    return out

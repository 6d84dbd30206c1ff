# mypy: disable-error-code="no-untyped-def"
"""Causal attention within the documents of a pack, for Hopper.

A program takes one tile of one document for one head, the longest walks first. It holds its own tile and streams the
others through the copy engine, which reads on past a document's end; the masks give those rows no weight.
Sizes: H heads of D channels, GROUP of which share their keys and values.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from motley.kernels import documents

LOG2_E = tl.constexpr(math.log2(math.e))
FORWARD: dict[str, Any] = {"STEP": 64, "num_warps": 4, "num_stages": 3}
QUERIES: dict[str, Any] = {"STEP": 64, "num_warps": 4, "num_stages": 2}
KEYS: dict[str, Any] = {"STEP": 64, "num_warps": 4, "num_stages": 2}
MOST_HEADS = 4  # of queries, in one program of `_keys`. More would write less, but share the work out worse


@triton.jit
def _place(tiles, H: tl.constexpr):
    """The head; the document's first row and its length; and the tile's first position in it."""
    entry = tiles + tl.program_id(0) // H * 3
    return tl.program_id(0) % H, tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def _cells(start, positions, head, HEADS: tl.constexpr, D: tl.constexpr):
    return (start.to(tl.int64) * HEADS + head) * D + (positions[:, None] * (HEADS * D) + tl.arange(0, D)[None, :])


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    q, k, v, out, log_sums, tiles, scale, tokens,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    head, start, length, first = _place(tiles, H)
    rows, column = first + tl.arange(0, TILE), head // GROUP * D
    cells, inside = _cells(start, rows, head, H, D), rows < length
    query = tl.load(q + cells, mask=inside[:, None], other=0.0)
    total, mass = tl.zeros((TILE, D), tl.float32), tl.zeros((TILE,), tl.float32)
    peak, factor = tl.full((TILE,), -float("inf"), tl.float32), scale * LOG2_E
    for at in tl.range(0, tl.minimum(first + TILE, length), STEP):
        scores = tl.dot(query, tl.trans(k.load([start + at, column])))
        if at + STEP > first:
            scores = tl.where(rows[:, None] >= at + tl.arange(0, STEP)[None, :], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * factor)
        weights, kept = tl.exp2(scores * factor - higher[:, None]), tl.exp2(peak - higher)
        mass, peak = mass * kept + tl.sum(weights, 1), higher
        total = tl.dot(weights.to(query.dtype), v.load([start + at, column]), total * kept[:, None])
    tl.store(out + cells, (total / mass[:, None]).to(query.dtype), mask=inside[:, None])
    tl.store(log_sums + head * tokens + start + rows, (peak + tl.log2(mass)) / LOG2_E, mask=inside)


@triton.jit(do_not_specialize=["tokens"])
def _queries(
    q, k, v, out, dy, log_sums, means, dq, tiles, scale, tokens,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also leaves each query's weighted mean of its weights' gradients, for `_keys`."""
    head, start, length, first = _place(tiles, H)
    rows, column = first + tl.arange(0, TILE), head // GROUP * D
    cells, inside, by_head = _cells(start, rows, head, H, D), rows < length, head * tokens + start + rows
    query, d_out = tl.load(q + cells, inside[:, None], 0.0), tl.load(dy + cells, inside[:, None], 0.0)
    mean = tl.sum(tl.load(out + cells, inside[:, None], 0.0).to(tl.float32) * d_out.to(tl.float32), 1)
    tl.store(means + by_head, mean, mask=inside)
    total, log_sum = tl.zeros((TILE, D), tl.float32), tl.load(log_sums + by_head, inside, 0.0) * LOG2_E
    for at in tl.range(0, tl.minimum(first + TILE, length), STEP):
        keys = k.load([start + at, column])
        scores, d_weights = tl.dot(query, tl.trans(keys)), tl.dot(d_out, tl.trans(v.load([start + at, column])))
        weights = tl.exp2(scores * (scale * LOG2_E) - log_sum[:, None])
        if at + STEP > first:
            weights = tl.where(rows[:, None] >= at + tl.arange(0, STEP)[None, :], weights, 0.0)
        total = tl.dot((weights * (d_weights - mean[:, None])).to(keys.dtype), keys, total)
    tl.store(dq + cells, (total * scale).to(query.dtype), mask=inside[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _keys(
    q, k, v, dy, log_sums, means, dk, dv, tiles, scale, tokens,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """The share of `HEADS` query heads. Tiles are mirrored, since here a document's first has most to do."""
    share, start, length, mirrored = _place(tiles, H // HEADS)
    first = tl.maximum(length - 1, 0) // TILE * TILE - mirrored
    rows, steps = first + tl.arange(0, TILE), tl.cdiv(length - first, STEP)
    shared, inside = _cells(start, rows, share * HEADS // GROUP, H // GROUP, D), rows[:, None] < length
    keys, values = tl.load(k + shared, inside, 0.0), tl.load(v + shared, inside, 0.0)
    d_keys, d_values = tl.zeros((TILE, D), tl.float32), tl.zeros((TILE, D), tl.float32)
    for step in tl.range(0, steps * HEADS):
        head, at = share * HEADS + step % HEADS, first + step // HEADS * STEP
        query, d_out = q.load([start + at, head * D]), dy.load([start + at, head * D])
        readers, by_head = at + tl.arange(0, STEP), head * tokens + start
        log_sum = tl.load(log_sums + by_head + readers, readers < length, float("inf")) * LOG2_E
        weights = tl.exp2(tl.dot(keys, tl.trans(query)) * (scale * LOG2_E) - log_sum[None, :])  # [keys, queries]
        if at < first + TILE:
            weights = tl.where(rows[:, None] <= readers[None, :], weights, 0.0)
        d_values = tl.dot(weights.to(keys.dtype), d_out, d_values)
        mean = tl.load(means + by_head + readers, readers < length, 0.0)
        d_keys = tl.dot((weights * (tl.dot(values, tl.trans(d_out)) - mean[None, :])).to(keys.dtype), query, d_keys)
    cells = _cells(start, rows, share, H // HEADS, D)
    tl.store(dk + cells, (d_keys * scale).to(dk.dtype.element_ty), mask=inside)
    tl.store(dv + cells, d_values.to(dv.dtype.element_ty), mask=inside)


def _streamed(rows: Tensor, settings: dict[str, Any]) -> TensorDescriptor:
    tokens, heads, channels = rows.shape
    return TensorDescriptor(rows, [tokens, heads * channels], [heads * channels, 1], [settings["STEP"], channels])


def _launch(kernel: Any, q: Tensor, k: Tensor, tiles: Tensor, settings: dict[str, Any], *tensors: Any) -> None:
    tokens, heads, channels = q.shape
    sizes = (tokens, heads, heads // k.shape[1], channels, documents.TILE)
    kernel[(len(tiles) * heads // settings.get("HEADS", 1),)](*tensors, tiles, channels**-0.5, *sizes, **settings)


def forward(q: Tensor, k: Tensor, v: Tensor, tiles: Tensor) -> tuple[Tensor, Tensor]:
    """All are contiguous. Beside the result, the log-sum-exp of each query's scores, [heads, tokens]."""
    out, log_sums = torch.empty_like(q), q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
    _launch(_forward, q, k, tiles, FORWARD, q, _streamed(k, FORWARD), _streamed(v, FORWARD), out, log_sums)
    return out, log_sums


def backward(dy: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor, tiles: Tensor) -> list[Tensor]:
    """The gradients of `k` and `v` come in shares, for `over_groups` to sum."""
    together = max(heads for heads in range(1, MOST_HEADS + 1) if q.shape[1] // k.shape[1] % heads == 0)
    means, dq = torch.empty_like(log_sums), torch.empty_like(q)
    dk, dv = (q.new_empty((len(q), q.shape[1] // together, q.shape[2])) for _ in "kv")
    keys, values = _streamed(k, QUERIES), _streamed(v, QUERIES)
    _launch(_queries, q, k, tiles, QUERIES, q, keys, values, out, dy, log_sums, means, dq)
    queries, d_out = _streamed(q, KEYS), _streamed(dy, KEYS)
    _launch(_keys, q, k, tiles, KEYS | {"HEADS": together}, queries, k, v, d_out, log_sums, means, dk, dv)
    return [dq, dk, dv]


@triton.jit(do_not_specialize=["rows"])
def _over_groups(shares, totals, rows, GROUP: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr):
    row, channel = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, D)[None, :]
    total = tl.zeros((ROWS, D), tl.float32)
    for member in tl.static_range(GROUP):
        total += tl.load(shares + (row * GROUP + member) * D + channel, mask=row < rows).to(tl.float32)
    tl.store(totals + row * D + channel, total.to(totals.dtype.element_ty), mask=row < rows)


def over_groups(shares: Tensor, groups: int) -> Tensor:
    tokens, heads, channels = shares.shape
    if heads == groups:
        return shares
    totals = shares.new_empty((tokens, groups, channels))
    _over_groups[(triton.cdiv(tokens * groups, 16),)](shares, totals, tokens * groups, heads // groups, channels, 16)
    return totals

# mypy: disable-error-code="no-untyped-def"
"""The head's matmul for Hopper, which exponentiates each tile of logits before it stores it.

A row's largest logit is not known by then, so its shift is the logit in a given column. Where another one lies far
above that, the row's tiles are made again, with the largest as the shift.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from motley.kernels.loss.loss_triton import LEEWAY
from motley.kernels.tiles_triton import COLUMNS, HALF, LOG2_E, PLAIN, ROWS, STEP, box, enlist, halves, place, programs

PICKED = tl.constexpr(64)  # rows a program


@triton.jit(do_not_specialize=["rows"])
def _pick(x, weight, columns, picked, rows, K: tl.constexpr):
    """The diagonal of a matmul: so it is rounded as in `_powers`, and a certain token has a loss of exactly 0."""
    own, step = tl.program_id(0) * PICKED + tl.arange(0, PICKED), tl.arange(0, STEP)[None, :]
    row = tl.minimum(own, rows - 1)[:, None].to(tl.int64)
    x, weight = x + row * K + step, weight + tl.load(columns + row) * K + step
    total = tl.zeros((PICKED, PICKED), tl.float32)
    for at in tl.range(0, K, STEP):
        total = tl.dot(tl.load(x + at, at + step < K, 0.0), tl.load(weight + at, at + step < K, 0.0).T, total)
    tl.store(picked + own, tl.sum(tl.where(own[:, None] == own[None, :], total, 0.0), 1), own < rows)


@triton.jit
def _store_half(out, logits, shift, row, start, N: tl.constexpr):
    """Returns its rows' sums of powers, and their largest exponents."""
    exponents = logits - shift[:, None]
    if N % HALF:
        exponents = tl.where(start + tl.arange(0, HALF)[None, :] < N, exponents, -float("inf"))
    powers = tl.exp2(exponents * LOG2_E)
    out.store([row, start], powers.to(tl.bfloat16))
    return tl.where(start < N, tl.sum(powers, 1), 0.0), tl.where(start < N, tl.max(exponents, 1), 0.0)


@triton.jit(do_not_specialize=["rows"])
def _powers(x, weight, out, shifts, masses, excesses, tiles, rows, N: tl.constexpr, K: tl.constexpr):
    across: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    count, stored = tl.cdiv(rows, ROWS) if tiles is None else tl.load(tiles), tl.program_id(0)
    for number in tl.range(tl.program_id(0), count * across, tl.num_programs(0), flatten=True):
        _, row, _, column = place(number, tiles, count, rows, across)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for at in tl.range(0, K, STEP):
            total = tl.dot(x.load([row, at]), weight.load([column * COLUMNS, at]).T, total)
        _, row, _, column = place(stored, tiles, count, rows, across)
        stored += tl.num_programs(0)
        own = row + tl.arange(0, ROWS)
        first, second = halves(total)
        shift = tl.load(shifts + own, own < rows, 0.0)
        mass, peak = _store_half(out, first, shift, row, column * COLUMNS, N)
        more, other = _store_half(out, second, shift, row, column * COLUMNS + HALF, N)
        tl.store(masses + column * rows + own, mass + more, own < rows)
        if tiles is None:
            peak = tl.maximum(peak, other)  # positive floats are ordered as their bits are
            tl.atomic_max(excesses + own, peak.to(tl.int32, bitcast=True), (own < rows) & (peak > LEEWAY), "relaxed")


@triton.jit(do_not_specialize=["rows"])
def _list_again(picked, excesses, shifts, tiles, rows):
    row = tl.program_id(0) * ROWS
    own = row + tl.arange(0, ROWS)
    excess = tl.load(excesses + own, own < rows, 0).to(tl.float32, bitcast=True)
    tl.store(shifts + own, tl.load(picked + own, own < rows) + excess, own < rows)
    if tl.max(excess) > 0:
        enlist(tiles, tl.atomic_add(tiles, 1), 0, row, rows - row)


def powers(x: Tensor, weight: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `loss._powers`."""
    (rows, width), size, down = x.shape, len(weight), triton.cdiv(len(x), ROWS.value)
    picked, shifts = (x.new_empty(rows, dtype=torch.float32) for _ in range(2))
    excesses, tiles = (x.new_zeros(count, dtype=torch.int32) for count in (rows, 1 + 3 * down))
    out, masses = x.new_empty((rows, size)), picked.new_empty((triton.cdiv(size, COLUMNS.value), rows))
    boxes = (x, box(ROWS, STEP)), (weight, box(COLUMNS, STEP)), (out, box(ROWS, HALF))
    operands = [TensorDescriptor.from_tensor(*own) for own in boxes]
    _pick[(triton.cdiv(rows, PICKED.value),)](x, weight, columns, picked, rows, width)
    _powers[programs(x)](*operands, picked, masses, excesses, None, rows, size, width, **PLAIN)
    _list_again[(down,)](picked, excesses, shifts, tiles, rows)
    _powers[programs(x)](*operands, shifts, masses, None, tiles, rows, size, width, **PLAIN)
    return out, shifts, masses.sum(dim=0), picked

# mypy: disable-error-code="no-untyped-def"
"""The matmuls of a gated feed-forward layer, or of many experts', for Hopper.

Experts' weights are stacked by rows, and their rows end at `ends`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, store_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

from motley.kernels.tiles_triton import BAND as BAND
from motley.kernels.tiles_triton import (
    COLUMNS,
    HALF,
    LOG2_E,
    PLAIN,
    QUARTER,
    ROWS,
    STEP,
    box,
    enlist,
    halves,
    place,
    programs,
)

LEAST_GATE = tl.constexpr(2.0**-40)  # in place of 0, which would leave nothing of `up` in the product
FARTHEST = 2**40  # bytes: the longest stride that the copy engine takes
GATED: dict[str, Any] = {"num_warps": 8, "num_stages": 3}


@triton.jit
def _list_tiles(ends, tiles, EXPERTS: tl.constexpr):
    expert, everyone = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    earlier = everyone < expert
    counts = tl.load(ends + everyone, earlier, 0) - tl.load(ends + everyone - 1, earlier & (everyone > 0), 0)
    at, end = tl.sum(tl.cdiv(counts, ROWS)), tl.load(ends + expert)
    for row in tl.range(tl.sum(counts), end, ROWS):
        enlist(tiles, at, expert, row, end - row)
        at += 1
    tl.store(tiles, at, mask=expert == EXPERTS - 1)


@triton.jit
def _sigmoid(x):
    """Without the care for subnormal numbers, which costs a fiftieth of the matmul."""
    below = 1 + tl.exp2(-LOG2_E * x)
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [below], tl.float32, True, 1)


@triton.jit(do_not_specialize=["rows"])
def _gated(x, both, gates, products, UP_FIRST: tl.constexpr, tiles, rows, N: tl.constexpr, K: tl.constexpr):
    """A tile's columns are half the gate's and half `up`'s."""
    across: tl.constexpr = (N + HALF - 1) // HALF
    count = tl.cdiv(rows, ROWS) if tiles is None else tl.load(tiles)
    stored = tl.program_id(0)  # a second counter lets the compiler overlap one tile's end with the next one's start
    for number in tl.range(tl.program_id(0), count * across, tl.num_programs(0), flatten=True):
        expert, row, left, column = place(number, tiles, count, rows, across)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for at in tl.range(0, K, STEP):
            weights = both.load([0, expert * N + column * HALF, at]).reshape(COLUMNS, STEP)
            total = tl.dot(x.load([row, at]), weights.T, total)
        expert, row, left, column = place(stored, tiles, count, rows, across)
        stored += tl.num_programs(0)
        gate, up = halves(total)
        if UP_FIRST:
            gate, up = up, gate
        gate = tl.where(tl.abs(gate) < LEAST_GATE, LEAST_GATE, gate)
        store_ragged(gates, row, left, [0, column * HALF], gate.to(tl.bfloat16))
        store_ragged(products, row, left, [0, column * HALF], (gate * _sigmoid(gate) * up).to(tl.bfloat16))


@triton.jit(do_not_specialize=["rows"])
def _product(x, weight, other_x, other_weight, out, BACK: tl.constexpr, tiles, rows, N: tl.constexpr, K: tl.constexpr):
    across: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    steps: tl.constexpr = (K + STEP - 1) // STEP
    count, stored = tl.cdiv(rows, ROWS) if tiles is None else tl.load(tiles), tl.program_id(0)
    for number in tl.range(tl.program_id(0), count * across, tl.num_programs(0), flatten=True):
        expert, row, left, column = place(number, tiles, count, rows, across)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in tl.range(0, steps if other_x is None else 2 * steps):
            own_x, own_weight, at = x, weight, step % steps * STEP
            if other_x is not None:  # noqa: SIM102 - only the outer one is decided while compiling
                if step >= steps:
                    own_x, own_weight = other_x, other_weight
            if BACK:
                weights = own_weight.load([expert * K + at, column * COLUMNS])
            else:
                weights = own_weight.load([expert * N + column * COLUMNS, at]).T
            total = tl.dot(own_x.load([row, at]), weights, total)
        expert, row, left, column = place(stored, tiles, count, rows, across)
        stored += tl.num_programs(0)
        first, second = halves(total)
        store_ragged(out, row, left, [0, column * COLUMNS], first.to(tl.bfloat16))
        store_ragged(out, row, left, [0, column * COLUMNS + HALF], second.to(tl.bfloat16))


@triton.jit
def _through_gate(d_products, gates, products, d_gates, size, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    outer, gate = tl.load(d_products + at, at < size).to(tl.float32), tl.load(gates + at, at < size).to(tl.float32)
    product, opening = tl.load(products + at, at < size).to(tl.float32), _sigmoid(gate)
    tl.store(d_gates + at, (outer * (product / gate + product * (1 - opening))).to(tl.bfloat16), at < size)
    tl.store(d_products + at, (outer * gate * opening).to(tl.bfloat16), at < size)


@triton.jit
def _add_grouped(total, dy, x, ends, FRESH: tl.constexpr, EXPERTS: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    across: tl.constexpr = (K + COLUMNS - 1) // COLUMNS
    each: tl.constexpr = across * ((N + ROWS - 1) // ROWS)
    for number in tl.range(tl.program_id(0), EXPERTS * each, tl.num_programs(0), flatten=True):
        expert, row, column = number // each, number % each // across * ROWS, number % across * COLUMNS
        start = tl.load(ends + expert - 1, mask=expert > 0, other=0)
        count, gradient = tl.load(ends + expert) - start, tl.zeros((ROWS, COLUMNS), tl.float32)
        steps = tl.maximum(tl.cdiv(count, STEP), 1)
        tl.assume(steps > 0)
        for step in tl.range(0, steps):
            outer = load_ragged(dy, start, count, [step * STEP, row])
            gradient = tl.dot(outer.T, load_ragged(x, start, count, [step * STEP, column]), gradient)
        first, second = halves(gradient)
        quarters = halves(first) + halves(second)
        for at in tl.static_range(4):
            quarter = quarters[at].reshape(1, ROWS, QUARTER).to(total.dtype)
            if FRESH:
                total.store([expert, row, column + at * QUARTER], quarter)
            else:  # no other program has these cells, but so the copy engine does the adding
                total.atomic_add([expert, row, column + at * QUARTER], quarter)


def _launch(kernel: Any, x: Tensor, out: Tensor, ends: Tensor | None, settings: dict[str, Any], *operands: Any) -> None:
    tiles = None
    if ends is not None:
        tiles = ends.new_empty(1 + 3 * (len(x) // ROWS.value + len(ends)))
        _list_tiles[(len(ends),)](ends, tiles, len(ends), num_warps=1)
    streamed = TensorDescriptor.from_tensor(x, box(ROWS, STEP))
    kernel[programs(x)](streamed, *operands, tiles, len(x), out.shape[1], x.shape[1], **settings)


def gated(x: Tensor, gate: Tensor, up: Tensor, ends: Tensor | None) -> tuple[Tensor, Tensor]:
    """The gates, and their SiLU times `up`'s results. The two weights are read as one tensor, wherever they lie."""
    if not 0 < abs(up.data_ptr() - gate.data_ptr()) < FARTHEST:
        gate, up = torch.stack([gate, up])
    apart = (up.data_ptr() - gate.data_ptr()) // gate.itemsize
    strides = [abs(apart), *gate.stride()]
    both = TensorDescriptor(up if apart < 0 else gate, [2, *gate.shape], strides, box(2, HALF, STEP))
    gates, products = (x.new_empty((len(x), len(gate) // (1 if ends is None else len(ends)))) for _ in range(2))
    results = (create_ragged_descriptor(own, box(ROWS, HALF)) for own in (gates, products))
    _launch(_gated, x, gates, ends, GATED, both, *results, apart < 0)
    return gates, products


def linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    out = x.new_empty((len(x), len(weight) // len(ends)))
    weights = TensorDescriptor.from_tensor(weight, box(COLUMNS, STEP))
    _launch(_product, x, out, ends, PLAIN, weights, None, None, create_ragged_descriptor(out, box(ROWS, HALF)), False)
    return out


def back(dy: Tensor, weight: Tensor, ends: Tensor | None, other: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """The gradient of a linear layer's input; with `other`, the sum of two layers'."""
    describe, out = TensorDescriptor.from_tensor, dy.new_empty((len(dy), weight.shape[1]))
    first, stored = describe(weight, box(STEP, COLUMNS)), box(ROWS, HALF)
    second = (describe(other[0], box(ROWS, STEP)), describe(other[1], box(STEP, COLUMNS))) if other else (None, None)
    _launch(_product, dy, out, ends, PLAIN, first, *second, create_ragged_descriptor(out, stored), True)
    return out


def through_gate(d_products: Tensor, gates: Tensor, products: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the gates and of `up`'s results. The second takes the place of `d_products`."""
    d_gates, size = torch.empty_like(gates), gates.numel()
    _through_gate[(triton.cdiv(size, 2048),)](d_products, gates, products, d_gates, size, 2048, num_warps=8)
    return d_gates, d_products


def add_grouped(total: Tensor, dy: Tensor, x: Tensor, ends: Tensor, fresh: bool) -> None:
    """As `sums_triton.add_grouped`."""
    by_expert = TensorDescriptor.from_tensor(total.view(len(ends), -1, x.shape[1]), box(1, ROWS, QUARTER))
    operands = create_ragged_descriptor(dy, box(STEP, ROWS)), create_ragged_descriptor(x, box(STEP, COLUMNS))
    _add_grouped[programs(x)](by_expert, *operands, ends, fresh, len(ends), dy.shape[1], x.shape[1], **PLAIN)

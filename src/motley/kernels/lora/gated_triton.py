# mypy: disable-error-code="no-untyped-def"
"""The kernels behind `gated.py`, for M rows of N inner values, and adapters of rank R.

A program takes a block of rows through a span of columns. Sums over all columns or all rows are thus left in parts,
which torch adds up: unlike atomics, that gives the same result in every run.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

FORWARD_CONFIG: dict[str, Any] = {"BLOCK_M": 64, "BLOCK_N": 64, "SPAN": 512, "STAGES": 3, "num_warps": 4}
BACKWARD_CONFIG: dict[str, Any] = {"BLOCK_M": 64, "BLOCK_N": 64, "SPAN": 512, "STAGES": 3, "num_warps": 4}
HIGH_RANK_BACKWARD_CONFIG = BACKWARD_CONFIG | {"STAGES": 2}  # a third would not fit a consumer card's shared memory


@triton.jit
def _load_narrow(narrow_ptr, rows, M, WHICH: tl.constexpr, COUNT: tl.constexpr, R: tl.constexpr):
    offsets = (rows[:, None] * COUNT + WHICH) * R + tl.arange(0, R)[None, :]
    return tl.load(narrow_ptr + offsets, mask=rows[:, None] < M, other=0.0)


@triton.jit
def _wide_offsets(columns, WHICH: tl.constexpr, N: tl.constexpr, R: tl.constexpr):
    return (WHICH * N + columns[:, None]) * R + tl.arange(0, R)[None, :]


@triton.jit
def _load_wide(wide_ptr, columns, WHICH: tl.constexpr, N: tl.constexpr, R: tl.constexpr):
    return tl.load(wide_ptr + _wide_offsets(columns, WHICH, N, R), mask=columns[:, None] < N, other=0.0)


@triton.jit
def _load_adapted(pointers, mask, narrow, wide):
    """A tile of a frozen matmul's result with its adapter's term, in fp32. It is zero outside the mask."""
    return tl.dot(narrow, wide.T, tl.load(pointers, mask=mask, other=0.0).to(tl.float32))


@triton.jit(do_not_specialize=["M"])
def _adapted_swiglu_kernel(
    gates_ptr, ups_ptr, narrow_ptr, wide_ptr, products_ptr, reduced_parts_ptr, M,
    N: tl.constexpr, R: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPAN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    span = tl.program_id(0)
    start_m = tl.program_id(1) * BLOCK_M
    rows = start_m + tl.arange(0, BLOCK_M)
    block_start = start_m.to(tl.int64) * N
    gate_narrow = _load_narrow(narrow_ptr, rows, M, 0, 2, R)
    up_narrow = _load_narrow(narrow_ptr, rows, M, 1, 2, R)

    reduced = tl.zeros((BLOCK_M, R), tl.float32)
    for start_n in tl.range(span * SPAN, tl.minimum((span + 1) * SPAN, N), BLOCK_N, num_stages=STAGES):
        columns = tl.multiple_of(start_n, BLOCK_N) + tl.arange(0, BLOCK_N)
        offsets = tl.arange(0, BLOCK_M)[:, None] * N + columns[None, :]
        mask = (rows[:, None] < M) & (columns[None, :] < N)
        gate_b = _load_wide(wide_ptr, columns, 0, N, R)
        up_b = _load_wide(wide_ptr, columns, 1, N, R)
        gate = _load_adapted(gates_ptr + block_start + offsets, mask, gate_narrow, gate_b)
        up = _load_adapted(ups_ptr + block_start + offsets, mask, up_narrow, up_b)
        product = (gate * tl.sigmoid(gate) * up).to(gate_b.dtype)
        tl.store(products_ptr + block_start + offsets, product, mask=mask)
        reduced = tl.dot(product, _load_wide(wide_ptr, columns, 2, N, R), reduced)

    part_offsets = (span.to(tl.int64) * M + rows[:, None]) * R + tl.arange(0, R)[None, :]
    tl.store(reduced_parts_ptr + part_offsets, reduced, mask=rows[:, None] < M)


@triton.jit
def _store_wide_gradient(part_ptr, inner, narrow, columns, WHICH: tl.constexpr, N: tl.constexpr, R: tl.constexpr):
    gradient = tl.dot(inner.T, narrow).to(inner.dtype)
    tl.store(part_ptr + _wide_offsets(columns, WHICH, N, R), gradient, mask=columns[:, None] < N)


@triton.jit(do_not_specialize=["M"])
def _adapted_swiglu_backward_kernel(
    d_products_ptr, gates_ptr, ups_ptr, narrow_ptr, wide_ptr, d_gates_ptr, reduced_parts_ptr, d_wide_parts_ptr, M,
    N: tl.constexpr, R: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPAN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The gradient of `up` takes the place of `d_products`."""
    span = tl.program_id(0)
    start_m = tl.program_id(1) * BLOCK_M
    rows = start_m + tl.arange(0, BLOCK_M)
    block_start = start_m.to(tl.int64) * N
    d_wide_ptr = d_wide_parts_ptr + tl.program_id(1).to(tl.int64) * (3 * N * R)
    gate_narrow = _load_narrow(narrow_ptr, rows, M, 0, 3, R)
    up_narrow = _load_narrow(narrow_ptr, rows, M, 1, 3, R)
    d_down_narrow = _load_narrow(narrow_ptr, rows, M, 2, 3, R)

    d_gate_narrow = tl.zeros((BLOCK_M, R), tl.float32)
    d_up_narrow = tl.zeros((BLOCK_M, R), tl.float32)
    down_narrow = tl.zeros((BLOCK_M, R), tl.float32)
    for start_n in tl.range(span * SPAN, tl.minimum((span + 1) * SPAN, N), BLOCK_N, num_stages=STAGES):
        columns = tl.multiple_of(start_n, BLOCK_N) + tl.arange(0, BLOCK_N)
        offsets = tl.arange(0, BLOCK_M)[:, None] * N + columns[None, :]
        mask = (rows[:, None] < M) & (columns[None, :] < N)
        gate_b = _load_wide(wide_ptr, columns, 0, N, R)
        up_b = _load_wide(wide_ptr, columns, 1, N, R)
        down_a = _load_wide(wide_ptr, columns, 2, N, R)
        gate = _load_adapted(gates_ptr + block_start + offsets, mask, gate_narrow, gate_b)
        up = _load_adapted(ups_ptr + block_start + offsets, mask, up_narrow, up_b)
        d_product = _load_adapted(d_products_ptr + block_start + offsets, mask, d_down_narrow, down_a)

        sigmoid = tl.sigmoid(gate)
        activated = gate * sigmoid
        product = (activated * up).to(gate_b.dtype)
        d_gate = (d_product * up * (sigmoid + activated * (1 - sigmoid))).to(gate_b.dtype)
        d_up = (d_product * activated).to(gate_b.dtype)
        tl.store(d_gates_ptr + block_start + offsets, d_gate, mask=mask)
        tl.store(d_products_ptr + block_start + offsets, d_up, mask=mask)

        d_gate_narrow = tl.dot(d_gate, gate_b, d_gate_narrow)
        d_up_narrow = tl.dot(d_up, up_b, d_up_narrow)
        down_narrow = tl.dot(product, down_a, down_narrow)
        _store_wide_gradient(d_wide_ptr, d_gate, gate_narrow, columns, 0, N, R)
        _store_wide_gradient(d_wide_ptr, d_up, up_narrow, columns, 1, N, R)
        _store_wide_gradient(d_wide_ptr, product, d_down_narrow, columns, 2, N, R)

    part_ptrs = reduced_parts_ptr + (span.to(tl.int64) * M + rows[:, None]) * (3 * R) + tl.arange(0, R)[None, :]
    tl.store(part_ptrs, d_gate_narrow, mask=rows[:, None] < M)
    tl.store(part_ptrs + R, d_up_narrow, mask=rows[:, None] < M)
    tl.store(part_ptrs + 2 * R, down_narrow, mask=rows[:, None] < M)


def swiglu(gates: Tensor, ups: Tensor, narrow: Tensor, wide: Tensor) -> tuple[Tensor, Tensor]:
    M = len(gates)
    _, N, R = wide.shape
    spans, row_blocks = _grid(M, N, FORWARD_CONFIG)
    products = gates.new_empty((M, N))
    reduced_parts = gates.new_empty((spans, M, R), dtype=torch.float32)
    _adapted_swiglu_kernel[spans, row_blocks](
        gates.contiguous(), ups.contiguous(), narrow.contiguous(), wide.contiguous(), products, reduced_parts, M,
        N=N, R=R, **FORWARD_CONFIG,
    )  # fmt: skip
    return products, reduced_parts.sum(0).to(gates.dtype)


def swiglu_backward(
    d_products: Tensor, gates: Tensor, ups: Tensor, narrow: Tensor, wide: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`d_products` is contiguous, and is overwritten."""
    M = len(gates)
    _, N, R = wide.shape
    config = BACKWARD_CONFIG if R <= 16 else HIGH_RANK_BACKWARD_CONFIG
    spans, row_blocks = _grid(M, N, config)
    d_gates = gates.new_empty((M, N))
    reduced_parts = gates.new_empty((spans, M, 3 * R), dtype=torch.float32)
    d_wide_parts = gates.new_empty((row_blocks, 3, N, R))  # their roundings add up to about one of the sum
    _adapted_swiglu_backward_kernel[spans, row_blocks](
        d_products, gates.contiguous(), ups.contiguous(), narrow.contiguous(), wide.contiguous(),
        d_gates, reduced_parts, d_wide_parts, M, N=N, R=R, **config,
    )  # fmt: skip
    return d_gates, d_products, reduced_parts.sum(0).to(gates.dtype), d_wide_parts.sum(0)


def _grid(rows: int, columns: int, config: dict[str, Any]) -> tuple[int, int]:
    return triton.cdiv(columns, config["SPAN"]), triton.cdiv(rows, config["BLOCK_M"])

# mypy: disable-error-code="no-untyped-def"
"""The kernels behind `gated.py`. The matmuls take M rows with K inputs each, and give N outputs for each row."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, store_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

from motley.kernels.matmul_hopper import (
    BLOCK_K,
    BLOCK_M,
    BLOCK_N,
    HALF_N,
    LOG2_E,
    MATMUL_CONFIG,
    block_shape,
    count_row_tiles,
    locate_tile,
    persistent_grid,
    split_columns,
    tile_list_size,
    write_tile_entry,
)

MIN_GATE = tl.constexpr(2.0**-40)  # replaces a gate of 0, whose product would tell the backward pass nothing of `up`
MAX_TMA_STRIDE = 2**40  # in bytes
SWIGLU_CONFIG: dict[str, Any] = {"num_warps": 8, "num_stages": 3}
ELEMENTWISE_BLOCK = 2048


@triton.jit
def _list_expert_tiles_kernel(ends_ptr, tile_list_ptr, EXPERTS: tl.constexpr):
    """Each program lists the row tiles of one expert, after those of the experts before it."""
    expert = tl.program_id(0)
    all_experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    is_earlier = all_experts < expert
    earlier_ends = tl.load(ends_ptr + all_experts, mask=is_earlier, other=0)
    earlier_starts = tl.load(ends_ptr + all_experts - 1, mask=is_earlier & (all_experts > 0), other=0)
    earlier_rows = earlier_ends - earlier_starts
    index = tl.sum(tl.cdiv(earlier_rows, BLOCK_M))
    end = tl.load(ends_ptr + expert)
    for start_m in tl.range(tl.sum(earlier_rows), end, BLOCK_M):
        write_tile_entry(tile_list_ptr, index, expert, start_m, end - start_m)
        index += 1
    tl.store(tile_list_ptr, index, mask=expert == EXPERTS - 1)


@triton.jit
def _fast_sigmoid(x):
    """A sigmoid that flushes subnormal numbers to zero. Handling them would add 2% to the matmul's time."""
    denominator = 1 + tl.exp2(-LOG2_E * x)
    return tl.inline_asm_elementwise(
        "rcp.approx.ftz.f32 $0, $1;", "=f,f", [denominator], dtype=tl.float32, is_pure=True, pack=1
    )


@triton.jit(do_not_specialize=["M"])
def _swiglu_matmul_kernel(
    x_desc, gate_up_desc, gates_desc, products_desc, tile_list_ptr, M,
    N: tl.constexpr, K: tl.constexpr, UP_FIRST: tl.constexpr,
):  # fmt: skip
    """Half of a tile's columns come from the gate's weight, and the other half from the same rows of `up`'s."""
    num_pid_n: tl.constexpr = (N + HALF_N - 1) // HALF_N
    num_pid_m = count_row_tiles(tile_list_ptr, M)
    # With a counter of its own for the epilogue, the compiler can overlap one tile's end with the next one's start.
    epilogue_tile_id = tl.program_id(0)
    for tile_id in tl.range(tl.program_id(0), num_pid_m * num_pid_n, tl.num_programs(0), flatten=True):
        expert, start_m, rows_left, pid_n = locate_tile(tile_id, tile_list_ptr, num_pid_m, M, num_pid_n)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start_k in tl.range(0, K, BLOCK_K):
            weights = gate_up_desc.load([0, expert * N + pid_n * HALF_N, start_k]).reshape(BLOCK_N, BLOCK_K)
            x = x_desc.load([start_m, start_k])
            acc = tl.dot(x, weights.T, acc)

        expert, start_m, rows_left, pid_n = locate_tile(epilogue_tile_id, tile_list_ptr, num_pid_m, M, num_pid_n)
        epilogue_tile_id += tl.num_programs(0)
        gate, up = split_columns(acc)
        if UP_FIRST:
            gate, up = up, gate
        gate = tl.where(tl.abs(gate) < MIN_GATE, MIN_GATE, gate)
        store_ragged(gates_desc, start_m, rows_left, [0, pid_n * HALF_N], gate.to(tl.bfloat16))
        product = gate * _fast_sigmoid(gate) * up
        store_ragged(products_desc, start_m, rows_left, [0, pid_n * HALF_N], product.to(tl.bfloat16))


@triton.jit(do_not_specialize=["M"])
def _grouped_matmul_kernel(
    x_desc, weight_desc, second_x_desc, second_weight_desc, out_desc, tile_list_ptr, M,
    N: tl.constexpr, K: tl.constexpr, WEIGHT_IS_KN: tl.constexpr, SQUARED_RELU: tl.constexpr = False,
):  # fmt: skip
    """`x` times each expert's weight, which is [N, K] or else [K, N]. The product of a second pair may be added."""
    num_pid_n: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    k_steps: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    num_pid_m = count_row_tiles(tile_list_ptr, M)
    epilogue_tile_id = tl.program_id(0)
    for tile_id in tl.range(tl.program_id(0), num_pid_m * num_pid_n, tl.num_programs(0), flatten=True):
        expert, start_m, rows_left, pid_n = locate_tile(tile_id, tile_list_ptr, num_pid_m, M, num_pid_n)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in tl.range(0, k_steps if second_x_desc is None else 2 * k_steps):
            a_desc, b_desc = x_desc, weight_desc
            start_k = step % k_steps * BLOCK_K
            if second_x_desc is not None:  # noqa: SIM102 - only the outer test is decided at compile time
                if step >= k_steps:
                    a_desc, b_desc = second_x_desc, second_weight_desc
            if WEIGHT_IS_KN:
                b = b_desc.load([expert * K + start_k, pid_n * BLOCK_N])
            else:
                b = b_desc.load([expert * N + pid_n * BLOCK_N, start_k]).T
            a = a_desc.load([start_m, start_k])
            acc = tl.dot(a, b, acc)

        expert, start_m, rows_left, pid_n = locate_tile(epilogue_tile_id, tile_list_ptr, num_pid_m, M, num_pid_n)
        epilogue_tile_id += tl.num_programs(0)
        if SQUARED_RELU:
            acc = tl.maximum(acc, 0.0, propagate_nan=tl.PropagateNan.ALL) * acc
        left, right = split_columns(acc)
        store_ragged(out_desc, start_m, rows_left, [0, pid_n * BLOCK_N], left.to(tl.bfloat16))
        store_ragged(out_desc, start_m, rows_left, [0, pid_n * BLOCK_N + HALF_N], right.to(tl.bfloat16))


@triton.jit
def _swiglu_backward_kernel(d_products_ptr, gates_ptr, products_ptr, d_gates_ptr, numel, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    d_product = tl.load(d_products_ptr + offsets, mask=offsets < numel).to(tl.float32)
    gate = tl.load(gates_ptr + offsets, mask=offsets < numel).to(tl.float32)
    product = tl.load(products_ptr + offsets, mask=offsets < numel).to(tl.float32)
    sigmoid = _fast_sigmoid(gate)
    d_gate_ptrs = d_gates_ptr + offsets
    d_gate = d_product * (product / gate + product * (1 - sigmoid))  # `product / gate` is `sigmoid × up`
    tl.store(d_gate_ptrs, d_gate.to(tl.bfloat16), mask=offsets < numel)
    d_up = d_product * gate * sigmoid
    tl.store(d_products_ptr + offsets, d_up.to(tl.bfloat16), mask=offsets < numel)


def gates_and_products(x: Tensor, gate: Tensor, up: Tensor, ends: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns `gate(x)` and `silu(gate(x)) * up(x)`."""
    M, K = x.shape
    N = len(gate) if ends is None else len(gate) // len(ends)
    gate_up_desc, up_first = _as_one_tensor(gate, up)
    gates = x.new_empty((M, N))
    products = x.new_empty((M, N))
    gates_desc = create_ragged_descriptor(gates, block_shape(BLOCK_M, HALF_N))
    products_desc = create_ragged_descriptor(products, block_shape(BLOCK_M, HALF_N))
    _swiglu_matmul_kernel[persistent_grid(x)](
        _rows_descriptor(x), gate_up_desc, gates_desc, products_desc, _tile_list(ends, M), M,
        N=N, K=K, UP_FIRST=up_first, **SWIGLU_CONFIG,
    )  # fmt: skip
    return gates, products


def _as_one_tensor(gate: Tensor, up: Tensor) -> tuple[TensorDescriptor, bool]:
    """Describes two weights as one tensor of [2, *shape], whose first stride is their distance in memory.

    Also returns whether `up` is the first of them.
    """
    if not 0 < abs(up.data_ptr() - gate.data_ptr()) < MAX_TMA_STRIDE:
        gate, up = torch.stack([gate, up])
    distance = (up.data_ptr() - gate.data_ptr()) // gate.itemsize
    up_first = distance < 0
    first = up if up_first else gate
    strides = [abs(distance), *gate.stride()]
    return TensorDescriptor(first, [2, *gate.shape], strides, block_shape(2, HALF_N, BLOCK_K)), up_first


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor, squared_relu: bool = False) -> Tensor:
    M, K = x.shape
    N = len(weight) // len(ends)
    out = x.new_empty((M, N))
    weight_desc = TensorDescriptor.from_tensor(weight, block_shape(BLOCK_N, BLOCK_K))
    out_desc = create_ragged_descriptor(out, block_shape(BLOCK_M, HALF_N))
    _grouped_matmul_kernel[persistent_grid(x)](
        _rows_descriptor(x), weight_desc, None, None, out_desc, _tile_list(ends, M), M,
        N=N, K=K, WEIGHT_IS_KN=False, SQUARED_RELU=squared_relu, **MATMUL_CONFIG,
    )  # fmt: skip
    return out


def input_gradient(
    dy: Tensor, weight: Tensor, ends: Tensor | None, second_layer: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """The gradient of a linear layer's input. `second_layer` is the `dy` and weight of another with the same input."""
    M, K = dy.shape
    N = weight.shape[1]
    dx = dy.new_empty((M, N))
    weight_block = block_shape(BLOCK_K, BLOCK_N)
    weight_desc = TensorDescriptor.from_tensor(weight, weight_block)
    second_dy_desc = second_weight_desc = None
    if second_layer is not None:
        second_dy, second_weight = second_layer
        second_dy_desc = _rows_descriptor(second_dy)
        second_weight_desc = TensorDescriptor.from_tensor(second_weight, weight_block)
    dx_desc = create_ragged_descriptor(dx, block_shape(BLOCK_M, HALF_N))
    _grouped_matmul_kernel[persistent_grid(dy)](
        _rows_descriptor(dy), weight_desc, second_dy_desc, second_weight_desc, dx_desc, _tile_list(ends, M), M,
        N=N, K=K, WEIGHT_IS_KN=True, **MATMUL_CONFIG,
    )  # fmt: skip
    return dx


def swiglu_backward(d_products: Tensor, gates: Tensor, products: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `gate(x)` and of `up(x)`. The second overwrites `d_products`."""
    d_gates = torch.empty_like(gates)
    numel = gates.numel()
    _swiglu_backward_kernel[(triton.cdiv(numel, ELEMENTWISE_BLOCK),)](
        d_products, gates, products, d_gates, numel, BLOCK=ELEMENTWISE_BLOCK, num_warps=8
    )
    return d_gates, d_products


def _rows_descriptor(x: Tensor) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, block_shape(BLOCK_M, BLOCK_K))


def _tile_list(ends: Tensor | None, rows: int) -> Tensor | None:
    """The experts' row tiles, listed on the device. A single layer needs no list."""
    if ends is None:
        return None
    experts = len(ends)
    max_row_tiles = rows // BLOCK_M.value + experts  # each expert may end in a partial tile
    tile_list = ends.new_empty(tile_list_size(max_row_tiles))
    _list_expert_tiles_kernel[(experts,)](ends, tile_list, EXPERTS=experts, num_warps=1)
    return tile_list

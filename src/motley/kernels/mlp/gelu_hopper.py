# mypy: disable-error-code="no-untyped-def"
"""The kernels behind `gelu.py`. The matmuls take M rows with K inputs each, and give N outputs for each row."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from motley.kernels.matmul_hopper import (
    BLOCK_K,
    BLOCK_M,
    BLOCK_N,
    MATMUL_CONFIG,
    QUARTER_N,
    block_shape,
    locate_tile,
    persistent_grid,
    split_quarters,
)

# GELU is `x / 2 × (1 + tanh(LINEAR × x + CUBIC × x³))`.
LINEAR = tl.constexpr(math.sqrt(2 / math.pi))
CUBIC = tl.constexpr(0.044715 * math.sqrt(2 / math.pi))
BACKWARD_CONFIG: dict[str, Any] = {"num_warps": 8, "num_stages": 3}  # a tile of slopes takes the room of a stage


@triton.jit
def _gelu_and_slope(x):
    square = x * x
    tanh = tl.inline_asm_elementwise(
        "tanh.approx.f32 $0, $1;", "=f,f", [x * (LINEAR + CUBIC * square)], dtype=tl.float32, is_pure=True, pack=1
    )
    gate = 0.5 + 0.5 * tanh
    gelu = x * gate
    return gelu, gate + gelu * (1 - tanh) * (LINEAR + 3 * CUBIC * square)


@triton.jit(do_not_specialize=["M"])
def _gelu_matmul_kernel(x_desc, weight_desc, bias_ptr, out_desc, slopes_desc, M, N: tl.constexpr, K: tl.constexpr):
    num_pid_n: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    num_pid_m = tl.cdiv(M, BLOCK_M)
    epilogue_tile_id = tl.program_id(0)  # see `gated_hopper.py`
    for tile_id in tl.range(tl.program_id(0), num_pid_m * num_pid_n, tl.num_programs(0), flatten=True):
        _, start_m, _, pid_n = locate_tile(tile_id, None, num_pid_m, M, num_pid_n)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start_k in tl.range(0, K, BLOCK_K):
            acc = tl.dot(x_desc.load([start_m, start_k]), weight_desc.load([pid_n * BLOCK_N, start_k]).T, acc)

        _, start_m, _, pid_n = locate_tile(epilogue_tile_id, None, num_pid_m, M, num_pid_n)
        epilogue_tile_id += tl.num_programs(0)
        quarters = split_quarters(acc)
        for index in tl.static_range(4):
            start_n = pid_n * BLOCK_N + index * QUARTER_N
            offs_n = start_n + tl.arange(0, QUARTER_N)
            bias = tl.load(bias_ptr + offs_n, mask=offs_n < N, other=0.0).to(tl.float32)
            gelu, slopes = _gelu_and_slope(quarters[index] + bias[None, :])
            out_desc.store([start_m, start_n], gelu.to(tl.bfloat16))
            if slopes_desc is not None:
                slopes_desc.store([start_m, start_n], slopes.to(tl.bfloat16))


@triton.jit(do_not_specialize=["M"])
def _gelu_backward_matmul_kernel(
    dy_desc, weight_desc, slopes_desc, out_desc, d_bias_partials_ptr, M, N: tl.constexpr, K: tl.constexpr
):
    """`dy @ weight × slopes`, and the sums of each tile's columns. TMA reads zeros past the last row."""
    num_pid_n: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    num_pid_m = tl.cdiv(M, BLOCK_M)
    epilogue_tile_id = tl.program_id(0)
    for tile_id in tl.range(tl.program_id(0), num_pid_m * num_pid_n, tl.num_programs(0), flatten=True):
        _, start_m, _, pid_n = locate_tile(tile_id, None, num_pid_m, M, num_pid_n)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start_k in tl.range(0, K, BLOCK_K):
            acc = tl.dot(dy_desc.load([start_m, start_k]), weight_desc.load([start_k, pid_n * BLOCK_N]), acc)

        _, start_m, _, pid_n = locate_tile(epilogue_tile_id, None, num_pid_m, M, num_pid_n)
        epilogue_tile_id += tl.num_programs(0)
        quarters = split_quarters(acc * slopes_desc.load([start_m, pid_n * BLOCK_N]).to(tl.float32))
        for index in tl.static_range(4):
            start_n = pid_n * BLOCK_N + index * QUARTER_N
            offs_n = start_n + tl.arange(0, QUARTER_N)
            out_desc.store([start_m, start_n], quarters[index].to(tl.bfloat16))
            tl.store(d_bias_partials_ptr + start_m // BLOCK_M * N + offs_n, tl.sum(quarters[index], 0), mask=offs_n < N)


def forward(x: Tensor, up: Tensor, bias: Tensor, with_slopes: bool) -> list[Tensor]:
    """Returns `gelu(x @ up.T + bias)`, and if asked, GELU's slopes there."""
    M, K = x.shape
    N = len(up)
    results = [x.new_empty((M, N)) for _ in range(2 if with_slopes else 1)]
    x_desc = _descriptor(x, BLOCK_M, BLOCK_K)
    up_desc = _descriptor(up, BLOCK_N, BLOCK_K)
    out_desc = _descriptor(results[0], BLOCK_M, QUARTER_N)
    slopes_desc = _descriptor(results[1], BLOCK_M, QUARTER_N) if with_slopes else None
    _gelu_matmul_kernel[persistent_grid(x)](x_desc, up_desc, bias, out_desc, slopes_desc, M, N=N, K=K, **MATMUL_CONFIG)
    return results


def backward(dy: Tensor, down: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradients of GELU's inputs and of the bias before it."""
    M, K = dy.shape
    N = down.shape[1]
    d_inner = torch.empty_like(slopes)
    d_bias_partials = dy.new_empty((triton.cdiv(M, BLOCK_M.value), N), dtype=torch.float32)
    dy_desc = _descriptor(dy, BLOCK_M, BLOCK_K)
    down_desc = _descriptor(down, BLOCK_K, BLOCK_N)
    slopes_desc = _descriptor(slopes, BLOCK_M, BLOCK_N)
    out_desc = _descriptor(d_inner, BLOCK_M, QUARTER_N)
    _gelu_backward_matmul_kernel[persistent_grid(dy)](
        dy_desc, down_desc, slopes_desc, out_desc, d_bias_partials, M, N=N, K=K, **BACKWARD_CONFIG
    )
    return d_inner, d_bias_partials.sum(0).to(dy.dtype)


def _descriptor(x: Tensor, block_rows: tl.constexpr, block_columns: tl.constexpr) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, block_shape(block_rows, block_columns))

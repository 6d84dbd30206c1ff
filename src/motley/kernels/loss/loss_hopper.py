# mypy: disable-error-code="no-untyped-def"
"""The output head's matmul for Hopper, which exponentiates each tile of logits before it stores it.

That saves even the one pass over the logits that `loss_triton.py` makes. A row's largest logit is not known until all
its tiles are done, so the row is shifted by its target's logit, which can be computed beforehand. If another logit
exceeds that by more than MAX_EXPONENT, the exponentials might overflow. A second launch then recomputes that tile of
rows, with the row's largest logit as its shift. The device lists those tiles itself, so the host never waits.

The matmul is [M, K] @ [N, K].T, for M rows, a vocabulary of N and a width of K.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from motley.kernels.loss.loss_triton import MAX_EXPONENT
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

TARGET_BLOCK_M = tl.constexpr(64)


@triton.jit(do_not_specialize=["M"])
def _target_logits_kernel(x_ptr, weight_ptr, targets_ptr, target_logits_ptr, M, K: tl.constexpr):
    """Each row's logit for its target, as the diagonal of a matmul.

    It is thereby rounded as in `_exp_logits_kernel`, so a token that the model is certain of has a loss of exactly 0.
    """
    offs_m = tl.program_id(0) * TARGET_BLOCK_M + tl.arange(0, TARGET_BLOCK_M)
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    rows = tl.minimum(offs_m, M - 1)[:, None].to(tl.int64)
    x_ptrs = x_ptr + rows * K + offs_k
    weight_ptrs = weight_ptr + tl.load(targets_ptr + rows) * K + offs_k
    acc = tl.zeros((TARGET_BLOCK_M, TARGET_BLOCK_M), tl.float32)
    for start_k in tl.range(0, K, BLOCK_K):
        x = tl.load(x_ptrs + start_k, mask=start_k + offs_k < K, other=0.0)
        weight = tl.load(weight_ptrs + start_k, mask=start_k + offs_k < K, other=0.0)
        acc = tl.dot(x, weight.T, acc)
    out_ptrs = target_logits_ptr + offs_m
    diagonal = tl.sum(tl.where(offs_m[:, None] == offs_m[None, :], acc, 0.0), 1)
    tl.store(out_ptrs, diagonal, mask=offs_m < M)


@triton.jit
def _exponentiate_and_store(out_desc, logits, shifts, start_m, start_n, N: tl.constexpr):
    """Takes half a tile. Returns each row's sum of exponentials, and its largest exponent."""
    exponents = logits - shifts[:, None]
    if N % HALF_N:
        exponents = tl.where(start_n + tl.arange(0, HALF_N)[None, :] < N, exponents, -float("inf"))
    exp_logits = tl.exp2(exponents * LOG2_E)
    out_desc.store([start_m, start_n], exp_logits.to(tl.bfloat16))
    row_sums = tl.where(start_n < N, tl.sum(exp_logits, 1), 0.0)
    row_maxima = tl.where(start_n < N, tl.max(exponents, 1), 0.0)
    return row_sums, row_maxima


@triton.jit(do_not_specialize=["M"])
def _exp_logits_kernel(
    x_desc, weight_desc, out_desc, shifts_ptr, partial_sums_ptr, excesses_ptr, tile_list_ptr, M,
    N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Without a tile list it takes all rows, and records each row's largest exponent if that is over MAX_EXPONENT."""
    num_pid_n: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    num_pid_m = count_row_tiles(tile_list_ptr, M)
    # With a counter of its own for the epilogue, the compiler can overlap one tile's end with the next one's start.
    epilogue_tile_id = tl.program_id(0)
    for tile_id in tl.range(tl.program_id(0), num_pid_m * num_pid_n, tl.num_programs(0), flatten=True):
        _, start_m, _, pid_n = locate_tile(tile_id, tile_list_ptr, num_pid_m, M, num_pid_n)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start_k in tl.range(0, K, BLOCK_K):
            x = x_desc.load([start_m, start_k])
            weight = weight_desc.load([pid_n * BLOCK_N, start_k])
            acc = tl.dot(x, weight.T, acc)

        _, start_m, _, pid_n = locate_tile(epilogue_tile_id, tile_list_ptr, num_pid_m, M, num_pid_n)
        epilogue_tile_id += tl.num_programs(0)
        offs_m = start_m + tl.arange(0, BLOCK_M)
        left, right = split_columns(acc)
        shifts = tl.load(shifts_ptr + offs_m, mask=offs_m < M, other=0.0)
        left_sums, left_maxima = _exponentiate_and_store(out_desc, left, shifts, start_m, pid_n * BLOCK_N, N)
        right_start = pid_n * BLOCK_N + HALF_N
        right_sums, right_maxima = _exponentiate_and_store(out_desc, right, shifts, start_m, right_start, N)
        tl.store(partial_sums_ptr + pid_n * M + offs_m, left_sums + right_sums, mask=offs_m < M)
        if tile_list_ptr is None:
            maxima = tl.maximum(left_maxima, right_maxima)
            excess_ptrs = excesses_ptr + offs_m
            bits = maxima.to(tl.int32, bitcast=True)  # positive floats are ordered as their bits are
            tl.atomic_max(excess_ptrs, bits, mask=(offs_m < M) & (maxima > MAX_EXPONENT), sem="relaxed")


@triton.jit(do_not_specialize=["M"])
def _list_overflowing_tiles_kernel(target_logits_ptr, excesses_ptr, shifts_ptr, tile_list_ptr, M):
    """Stores each row's final shift, and lists the row tiles in which some shift has changed."""
    start_m = tl.program_id(0) * BLOCK_M
    offs_m = start_m + tl.arange(0, BLOCK_M)
    excesses = tl.load(excesses_ptr + offs_m, mask=offs_m < M, other=0).to(tl.float32, bitcast=True)
    tl.store(shifts_ptr + offs_m, tl.load(target_logits_ptr + offs_m, mask=offs_m < M) + excesses, mask=offs_m < M)
    if tl.max(excesses) > 0:
        index = tl.atomic_add(tile_list_ptr, 1)
        write_tile_entry(tile_list_ptr, index, 0, start_m, M - start_m)


def exp_logits(x: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns `exp(x @ weight.T - shift)`, and for each row in fp32 its shift, its sum and its target's logit.

    `targets` is [rows, 1], and lies within the vocabulary.
    """
    M, K = x.shape
    N = len(weight)
    row_tiles = triton.cdiv(M, BLOCK_M.value)
    target_logits = x.new_empty(M, dtype=torch.float32)
    shifts = x.new_empty(M, dtype=torch.float32)
    excesses = x.new_zeros(M, dtype=torch.int32)  # the bits of floats
    tile_list = x.new_zeros(tile_list_size(row_tiles), dtype=torch.int32)
    out = x.new_empty((M, N))
    partial_sums = x.new_empty((triton.cdiv(N, BLOCK_N.value), M), dtype=torch.float32)
    descriptors = (
        TensorDescriptor.from_tensor(x, block_shape(BLOCK_M, BLOCK_K)),
        TensorDescriptor.from_tensor(weight, block_shape(BLOCK_N, BLOCK_K)),
        TensorDescriptor.from_tensor(out, block_shape(BLOCK_M, HALF_N)),
    )
    grid = persistent_grid(x)

    _target_logits_kernel[(triton.cdiv(M, TARGET_BLOCK_M.value),)](x, weight, targets, target_logits, M, K)
    _exp_logits_kernel[grid](*descriptors, target_logits, partial_sums, excesses, None, M, N, K, **MATMUL_CONFIG)
    _list_overflowing_tiles_kernel[(row_tiles,)](target_logits, excesses, shifts, tile_list, M)
    _exp_logits_kernel[grid](*descriptors, shifts, partial_sums, None, tile_list, M, N, K, **MATMUL_CONFIG)
    row_sums = partial_sums.sum(dim=0)
    return out, shifts, row_sums, target_logits

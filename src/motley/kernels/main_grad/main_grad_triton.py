# mypy: disable-error-code="no-untyped-def"
"""Kernels that add to a sum of gradients: a finished gradient, or the experts' as they are computed."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

ADD_BLOCK = 4096
WGRAD_CONFIG: dict[str, Any] = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 32, "num_warps": 4, "num_stages": 4}


@triton.jit
def _add_in_fp32_kernel(total_ptr, gradient_ptr, out_ptr, numel, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(total_ptr + offsets, mask=offsets < numel).to(tl.float32)
    if gradient_ptr is not None:
        total += tl.load(gradient_ptr + offsets, mask=offsets < numel).to(tl.float32)
    tl.store(out_ptr + offsets, total, mask=offsets < numel)


def add(total: Tensor, gradient: Tensor | None) -> Tensor:
    """The sum in fp32, in place if `total` is fp32. torch's kernel for mixed dtypes takes nearly twice as long."""
    out = total if total.dtype == torch.float32 else torch.empty_like(total, dtype=torch.float32)
    numel = total.numel()
    _add_in_fp32_kernel[(triton.cdiv(numel, ADD_BLOCK),)](total, gradient, out, numel, BLOCK=ADD_BLOCK, num_warps=8)
    return out


@triton.jit
def _grouped_wgrad_kernel(
    total_ptr, dy_ptr, x_ptr, ends_ptr, OVERWRITE: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One tile of one expert's gradient, which is [M outputs, N inputs]. K runs over the expert's rows."""
    num_pid_n: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile_id = tl.program_id(0)
    expert = tl.program_id(1)
    offs_k = tl.arange(0, BLOCK_K)[:, None]
    offs_m = tile_id // num_pid_n * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = tile_id % num_pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    first_row = tl.load(ends_ptr + expert - 1, mask=expert > 0, other=0)
    rows = tl.load(ends_ptr + expert) - first_row
    dy_ptrs = dy_ptr + (first_row.to(tl.int64) * M + (offs_k * M + offs_m[None, :]))
    x_ptrs = x_ptr + (first_row.to(tl.int64) * N + (offs_k * N + offs_n[None, :]))

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start_k in tl.range(0, rows, BLOCK_K):
        dy = tl.load(dy_ptrs, mask=(offs_k < rows - start_k) & (offs_m[None, :] < M), other=0.0)
        x = tl.load(x_ptrs, mask=(offs_k < rows - start_k) & (offs_n[None, :] < N), other=0.0)
        acc = tl.dot(tl.trans(dy), x, acc)
        dy_ptrs += BLOCK_K * M
        x_ptrs += BLOCK_K * N

    total_ptrs = total_ptr + (expert.to(tl.int64) * (M * N) + (offs_m[:, None] * N + offs_n[None, :]))
    mask = (offs_m[:, None] < M) & (offs_n[None, :] < N)
    if OVERWRITE:
        tl.store(total_ptrs, acc.to(total_ptr.dtype.element_ty), mask=mask)
    else:  # No other program writes here. An atomic addition is merely the cheapest way not to wait for a load.
        tl.atomic_add(total_ptrs, acc, mask=mask, sem="relaxed")


def grouped_wgrad(total: Tensor, dy: Tensor, x: Tensor, ends: Tensor, overwrite: bool) -> None:
    """Adds each expert's weight gradient, `dy.T @ x` over its rows, to its part of `total`; or overwrites that part."""
    M, N = dy.shape[1], x.shape[1]
    tiles = triton.cdiv(M, WGRAD_CONFIG["BLOCK_M"]) * triton.cdiv(N, WGRAD_CONFIG["BLOCK_N"])
    _grouped_wgrad_kernel[(tiles, len(ends))](total, dy, x, ends, OVERWRITE=overwrite, M=M, N=N, **WGRAD_CONFIG)

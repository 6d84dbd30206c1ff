# mypy: disable-error-code="no-untyped-def"
"""A cast to fp8 that reads a matrix once, and writes it and its transpose."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

CONFIG: dict[str, Any] = {"BLOCK_M": 128, "BLOCK_N": 128, "num_warps": 8}


@triton.jit
def _fp8_cast_kernel(
    x_ptr, scale_ptr, out_ptr, transposed_ptr, M,
    N: tl.constexpr, WITH_TRANSPOSE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    offs_m = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    offsets = offs_m[:, None] * N + offs_n[None, :]
    mask = (offs_m[:, None] < M) & (offs_n[None, :] < N)
    x = tl.load(x_ptr + offsets, mask=mask).to(tl.float32)
    out = (x * (1 / tl.load(scale_ptr))).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + offsets, out, mask=mask)
    if WITH_TRANSPOSE:
        transposed_mask = (offs_n[:, None] < N) & (offs_m[None, :] < M)
        tl.store(transposed_ptr + offs_n[:, None] * M + offs_m[None, :], tl.trans(out), mask=transposed_mask)


def cast_to_fp8(x: Tensor, scale: Tensor, dtype: torch.dtype, with_transpose: bool) -> tuple[Tensor, Tensor]:
    M, N = x.shape
    out = torch.empty_like(x, dtype=dtype)
    transposed = x.new_empty((N if with_transpose else 0, M), dtype=dtype)
    transposed_or_unused = transposed if with_transpose else out
    grid = (triton.cdiv(N, CONFIG["BLOCK_N"]), triton.cdiv(M, CONFIG["BLOCK_M"]))
    _fp8_cast_kernel[grid](x, scale, out, transposed_or_unused, M, N, WITH_TRANSPOSE=with_transpose, **CONFIG)
    return out, transposed

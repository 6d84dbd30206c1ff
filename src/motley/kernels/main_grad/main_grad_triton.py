# mypy: disable-error-code="no-untyped-def"
"""Adding to a sum of gradients: a finished one, or the experts' as they are computed."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096
GROUPED: dict[str, Any] = {"OUTS": 128, "INS": 128, "STEP": 32, "num_warps": 4, "num_stages": 4}


@triton.jit
def _add(before, gradient, after, size, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(before + at, mask=at < size).to(tl.float32) + tl.load(gradient + at, mask=at < size).to(tl.float32)
    tl.store(after + at, total, mask=at < size)


def add(total: Tensor, gradient: Tensor) -> Tensor:
    """In fp32, and in place if `total` is so already. torch's own kernel for mixed types takes nearly twice as long."""
    after = total if total.dtype == torch.float32 else torch.empty_like(total, dtype=torch.float32)
    _add[(triton.cdiv(total.numel(), BLOCK),)](total, gradient, after, total.numel(), BLOCK, num_warps=8)
    return after


@triton.jit
def _add_grouped(
    total, dy, x, ends, FRESH: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    OUTS: tl.constexpr, INS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    across: tl.constexpr = (INPUTS + INS - 1) // INS
    tile, expert, row = tl.program_id(0), tl.program_id(1), tl.arange(0, STEP)[:, None]
    outs, ins = tile // across * OUTS + tl.arange(0, OUTS), tile % across * INS + tl.arange(0, INS)
    start = tl.load(ends + expert - 1, mask=expert > 0, other=0)
    count = tl.load(ends + expert) - start
    dy += start.to(tl.int64) * OUTPUTS + (row * OUTPUTS + outs[None, :])
    x += start.to(tl.int64) * INPUTS + (row * INPUTS + ins[None, :])
    gradient = tl.zeros((OUTS, INS), tl.float32)
    for at in tl.range(0, count, STEP):
        left = tl.load(dy, mask=(row < count - at) & (outs[None, :] < OUTPUTS), other=0.0)
        right = tl.load(x, mask=(row < count - at) & (ins[None, :] < INPUTS), other=0.0)
        gradient = tl.dot(tl.trans(left), right, gradient)
        dy, x = dy + STEP * OUTPUTS, x + STEP * INPUTS
    total += expert.to(tl.int64) * (OUTPUTS * INPUTS) + (outs[:, None] * INPUTS + ins[None, :])
    inside = (outs[:, None] < OUTPUTS) & (ins[None, :] < INPUTS)
    if FRESH:
        tl.store(total, gradient.to(total.dtype.element_ty), mask=inside)
    else:  # no other program has these cells; an atomic addition is only the cheapest way not to wait for a load
        tl.atomic_add(total, gradient, mask=inside, sem="relaxed")


def add_grouped(total: Tensor, dy: Tensor, x: Tensor, ends: Tensor, fresh: bool) -> None:
    outputs, inputs = dy.shape[1], x.shape[1]
    tiles = triton.cdiv(outputs, GROUPED["OUTS"]) * triton.cdiv(inputs, GROUPED["INS"])
    _add_grouped[(tiles, len(ends))](total, dy, x, ends, fresh, outputs, inputs, **GROUPED)

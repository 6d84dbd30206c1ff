"""The two passes of `loss` over a chunk of logits, one program a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit(do_not_specialize=["rows"])
def _measure(logits, targets, out, rows, columns: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0)
    logits += row.to(tl.int64) * columns
    peak, mass = -float("inf"), 0.0
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(logits + at, mask=at < columns, other=-float("inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(values))
        mass = mass * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher))
        peak = higher
    target = tl.load(targets + row)
    picked = tl.load(logits + target, mask=(target >= 0) & (target < columns), other=0.0)
    tl.store(out + row, peak + tl.log(mass))
    tl.store(out + rows + row, picked.to(tl.float32))


@triton.jit
def _to_gradient(logits, targets, log_sums, scale, columns: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0)
    logits += row.to(tl.int64) * columns
    target, log_sum = tl.load(targets + row), tl.load(log_sums + row)
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(logits + at, mask=at < columns).to(tl.float32)
        gradient = (tl.exp(values - log_sum) - tl.where(at == target, 1.0, 0.0)) * scale
        tl.store(logits + at, gradient.to(logits.dtype.element_ty), mask=at < columns)


def measure_logits(logits: Tensor, targets: Tensor) -> Tensor:
    rows, columns = logits.shape
    out = logits.new_empty((2, rows), dtype=torch.float32)
    _measure[(rows,)](logits, targets, out, rows, columns, BLOCK, num_warps=8)
    return out


def logits_to_gradient(logits: Tensor, targets: Tensor, log_sum: Tensor, scale: float) -> Tensor:
    rows, columns = logits.shape
    _to_gradient[(rows,)](logits, targets, log_sum, scale, columns, BLOCK, num_warps=8)
    return logits

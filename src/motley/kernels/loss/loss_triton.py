# mypy: disable-error-code="no-untyped-def"
"""`loss.exponentiate` in one pass over the logits, one program a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048
LEEWAY = tl.constexpr(30.0)  # how far a logit may pass its row's shift, before what is written has to be scaled anew


@triton.jit
def _exponentiate(logits, shifts, masses, columns: tl.constexpr, BLOCK: tl.constexpr):
    row, block = tl.program_id(0), tl.arange(0, BLOCK)
    logits += row.to(tl.int64) * columns + block
    shift, mass = -float("inf"), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, columns, BLOCK):
        values = tl.load(logits + start, mask=start + block < columns, other=-float("inf")).to(tl.float32)
        peak = tl.max(values)
        if peak > shift + LEEWAY:
            kept = tl.exp(shift - peak)
            for earlier in range(0, start, BLOCK):
                tl.store(logits + earlier, (tl.load(logits + earlier) * kept).to(logits.dtype.element_ty))
            shift, mass = peak, mass * kept
        powers = tl.exp(values - shift)
        mass += powers
        tl.store(logits + start, powers.to(logits.dtype.element_ty), mask=start + block < columns)
    tl.store(shifts + row, shift)
    tl.store(masses + row, tl.sum(mass))


def exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    shifts, masses = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    _exponentiate[(len(logits),)](logits, shifts, masses, logits.shape[1], BLOCK, num_warps=4)
    return shifts, masses

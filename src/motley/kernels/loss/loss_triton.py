# mypy: disable-error-code="no-untyped-def"
"""The exponentials of the logits, in place and in one pass, with one program for each row.

The softmax is left unnormalised. Each row's divisor goes into the other operand of the matmuls that follow, so no
second pass over the logits is needed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048
MAX_EXPONENT = tl.constexpr(30.0)  # how far a logit may exceed its row's shift, before the row gets a new shift


@triton.jit
def _exponentiate_kernel(logits_ptr, shifts_ptr, row_sums_ptr, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    offsets = tl.arange(0, BLOCK)
    row_ptrs = logits_ptr + (row.to(tl.int64) * VOCAB + offsets)
    shift = -float("inf")
    partial_sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        logits = tl.load(row_ptrs + start, mask=start + offsets < VOCAB, other=-float("inf")).to(tl.float32)
        block_max = tl.max(logits)
        if block_max > shift + MAX_EXPONENT:  # after the first block this is rare
            rescale = tl.exp(shift - block_max)
            for earlier in range(0, start, BLOCK):
                tl.store(row_ptrs + earlier, (tl.load(row_ptrs + earlier) * rescale).to(logits_ptr.dtype.element_ty))
            shift = block_max
            partial_sums *= rescale
        exp_logits = tl.exp(logits - shift)
        partial_sums += exp_logits
        tl.store(row_ptrs + start, exp_logits.to(logits_ptr.dtype.element_ty), mask=start + offsets < VOCAB)
    tl.store(shifts_ptr + row, shift)
    tl.store(row_sums_ptr + row, tl.sum(partial_sums))


def exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrites `logits` with `exp(logits - shift)`. Returns each row's shift and sum, in fp32."""
    rows, vocab = logits.shape
    shifts = logits.new_empty(rows, dtype=torch.float32)
    row_sums = logits.new_empty(rows, dtype=torch.float32)
    _exponentiate_kernel[(rows,)](logits, shifts, row_sums, VOCAB=vocab, BLOCK=BLOCK, num_warps=4)
    return shifts, row_sums

"""AdamW in one pass over memory, which also widens the gradient and rounds the new value."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from motley import private_apis
from motley.kernels.adamw import AdamwSettings, AdamwTensors

BLOCK = 2048


@triton.jit(do_not_specialize=["slot"])
def _update(  # type: ignore[no-untyped-def]
    values, gradients, means, squares, rounded, corrections, divisor, stop, slot, size,
    lr, kept, gain1, gain2, eps, ROUNDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    if tl.load(stop) == 0:
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        inside = at < size
        gradient = tl.load(gradients + at, mask=inside).to(tl.float32) / tl.load(divisor)
        mean, square = tl.load(means + at, mask=inside), tl.load(squares + at, mask=inside)
        mean += gain1 * (gradient - mean)
        square += gain2 * (gradient * gradient - square)
        spread = tl.sqrt(square / tl.load(corrections + 2 * slot + 1)) + eps
        value = tl.load(values + at, mask=inside) * kept - lr / tl.load(corrections + 2 * slot) * mean / spread
        tl.store(means + at, mean, mask=inside)
        tl.store(squares + at, square, mask=inside)
        tl.store(values + at, value, mask=inside)
        if ROUNDS:
            tl.store(rounded + at, value.to(rounded.dtype.element_ty), mask=inside)


def adamw(slots: Sequence[AdamwTensors], rule: AdamwSettings, divisor: Tensor, stop: Tensor) -> None:
    counts = [slot.updates for slot in slots]
    private_apis.foreach_add_(counts, [1 - stop] * len(counts))
    updates = torch.stack(counts).double()
    corrections = torch.stack([1 - beta**updates for beta in rule.betas], dim=1).float()
    scalars = (rule.lr, 1 - rule.lr * rule.weight_decay, 1 - rule.betas[0], 1 - rule.betas[1], rule.eps)
    for number, (value, gradient, mean, square, _, rounded) in enumerate(slots):
        tensors = (value, gradient.contiguous(), mean, square, value if rounded is None else rounded)
        _update[(triton.cdiv(value.numel(), BLOCK),)](
            *tensors, corrections, divisor, stop, number, value.numel(), *map(float, scalars),
            rounded is not None, BLOCK, num_warps=8,
        )  # fmt: skip

# mypy: disable-error-code="no-untyped-def"
"""Each of Muon's passes as one kernel. All tensors are contiguous."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048


@triton.jit
def _nesterov_direction_kernel(
    gradient_ptr, momentum_ptr, direction_ptr, clip_divisor_ptr, skip_ptr, beta, one_minus_beta, numel,
    BLOCK: tl.constexpr,
):  # fmt: skip
    if tl.load(skip_ptr) != 0:
        return
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < numel
    gradient = tl.load(gradient_ptr + offsets, mask=mask).to(tl.float32) / tl.load(clip_divisor_ptr)
    momentum = tl.load(momentum_ptr + offsets, mask=mask)
    momentum += one_minus_beta * (gradient - momentum)
    direction = gradient + beta * (momentum - gradient)
    tl.store(momentum_ptr + offsets, momentum, mask=mask)
    tl.store(direction_ptr + offsets, direction.to(direction_ptr.dtype.element_ty), mask=mask)


@triton.jit
def _apply_update_kernel(
    value_ptr, bf16_copy_ptr, update_ptr, skip_ptr, decay_factor, step_size, numel, BLOCK: tl.constexpr
):
    if tl.load(skip_ptr) != 0:
        return
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < numel
    update = tl.load(update_ptr + offsets, mask=mask).to(tl.float32)
    value = decay_factor * tl.load(value_ptr + offsets, mask=mask) - step_size * update
    tl.store(value_ptr + offsets, value, mask=mask)
    if bf16_copy_ptr is not None:
        tl.store(bf16_copy_ptr + offsets, value.to(tl.bfloat16), mask=mask)


def nesterov_direction(
    gradient: Tensor, momentum: Tensor, direction: Tensor, beta: float, clip_divisor: Tensor, skip: Tensor
) -> None:
    assert momentum.is_contiguous()
    numel = momentum.numel()
    _nesterov_direction_kernel[(triton.cdiv(numel, BLOCK),)](
        gradient, momentum, direction, clip_divisor, skip, float(beta), float(1 - beta), numel, BLOCK, num_warps=8
    )


def apply_update(
    value: Tensor, bf16_copy: Tensor | None, update: Tensor, decay_factor: float, step_size: float, skip: Tensor
) -> None:
    assert value.is_contiguous()
    numel = value.numel()
    _apply_update_kernel[(triton.cdiv(numel, BLOCK),)](
        value, bf16_copy, update, skip, float(decay_factor), float(step_size), numel, BLOCK, num_warps=8
    )

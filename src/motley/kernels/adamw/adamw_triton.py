# mypy: disable-error-code="no-untyped-def"
"""AdamW in one pass over memory, which also casts the gradient to fp32 and the new value to bf16."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from motley import private_apis
from motley.kernels.adamw.arguments import AdamwSettings, AdamwTensors

BLOCK = 2048


@triton.jit(do_not_specialize=["weight_index"])
def _adamw_kernel(
    value_ptr, gradient_ptr, exp_avg_ptr, exp_avg_sq_ptr, bf16_copy_ptr,
    bias_corrections_ptr, clip_divisor_ptr, skip_ptr, weight_index, numel,
    lr, decay_factor, one_minus_beta1, one_minus_beta2, eps,
    HAS_BF16_COPY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    if tl.load(skip_ptr) == 0:
        offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        mask = offsets < numel
        gradient = tl.load(gradient_ptr + offsets, mask=mask).to(tl.float32) / tl.load(clip_divisor_ptr)
        exp_avg = tl.load(exp_avg_ptr + offsets, mask=mask)
        exp_avg_sq = tl.load(exp_avg_sq_ptr + offsets, mask=mask)

        exp_avg += one_minus_beta1 * (gradient - exp_avg)
        exp_avg_sq += one_minus_beta2 * (gradient * gradient - exp_avg_sq)
        bias_correction2 = tl.load(bias_corrections_ptr + 2 * weight_index + 1)
        denominator = tl.sqrt(exp_avg_sq / bias_correction2) + eps
        value = tl.load(value_ptr + offsets, mask=mask) * decay_factor
        bias_correction1 = tl.load(bias_corrections_ptr + 2 * weight_index)
        value -= lr / bias_correction1 * exp_avg / denominator

        tl.store(exp_avg_ptr + offsets, exp_avg, mask=mask)
        tl.store(exp_avg_sq_ptr + offsets, exp_avg_sq, mask=mask)
        tl.store(value_ptr + offsets, value, mask=mask)
        if HAS_BF16_COPY:
            tl.store(bf16_copy_ptr + offsets, value.to(bf16_copy_ptr.dtype.element_ty), mask=mask)


def adamw(weights: Sequence[AdamwTensors], settings: AdamwSettings, clip_divisor: Tensor, skip: Tensor) -> None:
    steps = [weight.step for weight in weights]
    private_apis.foreach_add_(steps, [1 - skip] * len(steps))
    exponents = torch.stack(steps).double()
    bias_corrections = torch.stack([1 - beta**exponents for beta in settings.betas], dim=1).float()  # [weights, 2]

    beta1, beta2 = settings.betas
    decay_factor = 1 - settings.lr * settings.weight_decay
    scalars = [float(scalar) for scalar in (settings.lr, decay_factor, 1 - beta1, 1 - beta2, settings.eps)]
    for index, weight in enumerate(weights):
        numel = weight.value.numel()
        has_bf16_copy = weight.bf16_copy is not None
        bf16_copy = weight.bf16_copy if has_bf16_copy else weight.value  # an unused pointer
        _adamw_kernel[(triton.cdiv(numel, BLOCK),)](
            weight.value, weight.gradient.contiguous(), weight.exp_avg, weight.exp_avg_sq, bf16_copy,
            bias_corrections, clip_divisor, skip, index, numel, *scalars,
            HAS_BF16_COPY=has_bf16_copy, BLOCK=BLOCK, num_warps=8,
        )  # fmt: skip

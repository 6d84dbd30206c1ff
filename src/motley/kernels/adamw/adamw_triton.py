# mypy: disable-error-code="no-untyped-def"
"""AdamW in one pass over memory, which also casts the gradient to fp32 and the new value to bf16.

One launch takes many weights, from a table of their addresses. Shards and adapters are so small that a launch for each
would leave the device waiting for the host.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from motley import private_apis
from motley.kernels.adamw.arguments import AdamwSettings, AdamwTensors
from motley.kernels.documents import to_device

BLOCK = 2048
PROGRAMS = 2048  # the most that share a weight
ALIGNMENT = tl.constexpr(16)  # of addresses in bytes, and of sizes in elements, for the widest loads
COLUMNS = tl.constexpr(7)  # of the table: five addresses, the size, and the row of the bias corrections


class _Kind(NamedTuple):
    """What the weights of one launch have in common."""

    has_bf16_gradient: bool
    has_bf16_copy: bool
    is_aligned: bool


@triton.jit
def _pointer(address_ptr, dtype: tl.constexpr, ALIGNED: tl.constexpr):
    pointer = tl.load(address_ptr).to(tl.pointer_type(dtype))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, ALIGNMENT)
    return pointer


@triton.jit
def _adamw_kernel(
    table_ptr, bias_corrections_ptr, clip_divisor_ptr, skip_ptr,
    lr, decay_factor, one_minus_beta1, one_minus_beta2, eps,
    BF16_GRADIENT: tl.constexpr, HAS_BF16_COPY: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row_ptr = table_ptr + COLUMNS * tl.program_id(1)
    value_ptr = _pointer(row_ptr, tl.float32, ALIGNED)
    gradient_ptr = _pointer(row_ptr + 1, tl.bfloat16 if BF16_GRADIENT else tl.float32, ALIGNED)
    exp_avg_ptr = _pointer(row_ptr + 2, tl.float32, ALIGNED)
    exp_avg_sq_ptr = _pointer(row_ptr + 3, tl.float32, ALIGNED)
    bf16_copy_ptr = _pointer(row_ptr + 4, tl.bfloat16, ALIGNED)
    numel = tl.where(tl.load(skip_ptr) == 0, tl.load(row_ptr + 5), 0)
    if ALIGNED:
        numel = numel // ALIGNMENT * ALIGNMENT  # so that the compiler knows
    weight_index = tl.load(row_ptr + 6)
    bias_correction1 = tl.load(bias_corrections_ptr + 2 * weight_index)
    bias_correction2 = tl.load(bias_corrections_ptr + 2 * weight_index + 1)
    clip_divisor = tl.load(clip_divisor_ptr)

    for block in range(tl.program_id(0), tl.cdiv(numel, BLOCK).to(tl.int32), tl.num_programs(0)):
        offsets = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        mask = offsets < numel
        gradient = tl.load(gradient_ptr + offsets, mask=mask).to(tl.float32) / clip_divisor
        exp_avg = tl.load(exp_avg_ptr + offsets, mask=mask)
        exp_avg_sq = tl.load(exp_avg_sq_ptr + offsets, mask=mask)
        value = tl.load(value_ptr + offsets, mask=mask) * decay_factor

        exp_avg += one_minus_beta1 * (gradient - exp_avg)
        exp_avg_sq += one_minus_beta2 * (gradient * gradient - exp_avg_sq)
        denominator = tl.sqrt(exp_avg_sq / bias_correction2) + eps
        value -= lr / bias_correction1 * exp_avg / denominator

        tl.store(exp_avg_ptr + offsets, exp_avg, mask=mask)
        tl.store(exp_avg_sq_ptr + offsets, exp_avg_sq, mask=mask)
        tl.store(value_ptr + offsets, value, mask=mask)
        if HAS_BF16_COPY:
            tl.store(bf16_copy_ptr + offsets, value.to(tl.bfloat16), mask=mask)


def adamw(weights: Sequence[AdamwTensors], settings: AdamwSettings, clip_divisor: Tensor, skip: Tensor) -> None:
    steps = [weight.step for weight in weights]
    private_apis.foreach_add_(steps, [1 - skip] * len(steps))
    exponents = torch.stack(steps).double()
    bias_corrections = torch.stack([1 - beta**exponents for beta in settings.betas], dim=1).float()  # [weights, 2]

    beta1, beta2 = settings.betas
    decay_factor = 1 - settings.lr * settings.weight_decay
    scalars = [float(scalar) for scalar in (settings.lr, decay_factor, 1 - beta1, 1 - beta2, settings.eps)]
    weights = [weight._replace(gradient=weight.gradient.contiguous()) for weight in weights]
    for kind, rows in _tables(weights).items():
        table = np.array(rows, dtype=np.int64)
        programs = min(triton.cdiv(int(table[:, 5].max()), BLOCK), PROGRAMS)
        _adamw_kernel[(programs, len(table))](
            to_device(table, skip.device), bias_corrections, clip_divisor, skip, *scalars, *kind, BLOCK, num_warps=8
        )


def _tables(weights: Sequence[AdamwTensors]) -> dict[_Kind, list[tuple[int, ...]]]:
    tables = defaultdict(list)
    for index, weight in enumerate(weights):
        bf16_copy = weight.value if weight.bf16_copy is None else weight.bf16_copy  # or an unused address
        tensors = weight.value, weight.gradient, weight.exp_avg, weight.exp_avg_sq, bf16_copy
        row = (*(tensor.data_ptr() for tensor in tensors), weight.value.numel())
        is_aligned = not any(entry % ALIGNMENT.value for entry in row)
        kind = _Kind(weight.gradient.dtype == torch.bfloat16, weight.bf16_copy is not None, is_aligned)
        tables[kind].append((*row, index))
    return tables

"""AdamW on fp32 values. Whether to update, and how far to scale the gradients down, is read on the device."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.optim.adamw import adamw as torch_adamw


class AdamwTensors(NamedTuple):
    """One weight's tensors."""

    value: Tensor
    gradient: Tensor  # in fp32 or bf16
    mean: Tensor
    square: Tensor
    updates: Tensor  # so far
    rounded: Tensor | None  # a bf16 copy of the value, to keep up to date


class AdamwSettings(NamedTuple):
    lr: float
    weight_decay: float
    betas: tuple[float, float]
    eps: float


def adamw(slots: Sequence[AdamwTensors], rule: AdamwSettings, divisor: Tensor, stop: Tensor) -> None:
    """`stop` is 1 to leave everything as it is, or else 0."""
    if slots and divisor.is_cuda:
        from motley.kernels.adamw import adamw_triton  # Triton comes only with torch's GPU builds

        return adamw_triton.adamw(slots, rule, divisor, stop)
    torch_adamw(
        [slot.value for slot in slots],
        [slot.gradient.float() for slot in slots],
        [slot.mean for slot in slots],
        [slot.square for slot in slots],
        [],
        [slot.updates for slot in slots],
        fused=True,
        grad_scale=divisor,
        found_inf=stop,
        amsgrad=False,
        beta1=rule.betas[0],
        beta2=rule.betas[1],
        lr=rule.lr,
        weight_decay=rule.weight_decay,
        eps=rule.eps,
        maximize=False,
    )
    for slot in slots:
        if slot.rounded is not None:
            slot.rounded.copy_(slot.value)

"""Muon's two passes over a weight, before and after the orthogonalisation.

`skip` is 1 to leave everything as it is, or else 0. Like `clip_divisor`, it is read on the device.
"""

import torch
from torch import Tensor


def nesterov_direction(
    gradient: Tensor, momentum: Tensor, beta: float, clip_divisor: Tensor, skip: Tensor, dtype: torch.dtype
) -> Tensor:
    """Moves the momentum towards the clipped gradient, in place, and returns Nesterov's mix of the two in `dtype`.

    The result of a skipped step means nothing.
    """
    direction = torch.empty_like(momentum, dtype=dtype)
    if momentum.is_cuda:
        from motley.kernels.muon import muon_triton  # Triton comes only with torch's GPU builds

        muon_triton.nesterov_direction(gradient.contiguous(), momentum, direction, beta, clip_divisor, skip)
        return direction
    if skip:
        return direction.zero_()
    clipped = gradient.float() / clip_divisor
    momentum.lerp_(clipped, 1 - beta)
    return torch.lerp(clipped, momentum, beta, out=direction)


def apply_update(
    value: Tensor, bf16_copy: Tensor | None, update: Tensor, decay_factor: float, step_size: float, skip: Tensor
) -> None:
    """Sets the fp32 `value`, and its copy, to `decay_factor × value − step_size × update`."""
    if value.is_cuda:
        from motley.kernels.muon import muon_triton

        muon_triton.apply_update(value, bf16_copy, update.contiguous(), decay_factor, step_size, skip)
    elif not skip:
        value.mul_(decay_factor).sub_(update, alpha=step_size)
        if bf16_copy is not None:
            bf16_copy.copy_(value)

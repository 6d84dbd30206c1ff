"""Clipping by the global gradient norm. All of it stays on the device."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from motley import private_apis


def squared_norm(gradients: Iterable[Tensor], device: torch.device) -> Tensor:
    """Of all these gradients together, as a float64 scalar."""
    filled = [gradient for gradient in gradients if gradient.numel()]
    if not filled:
        return torch.zeros((), dtype=torch.float64, device=device)
    norms = _norms_by_tensor(filled) if device.type == "cuda" else _norms_by_row(filled)
    return norms.double().square().sum()


def clip_divisor(total_squared_norm: Tensor, max_norm: float) -> Tensor:
    """What the gradients must be divided by for their norm to be at most `max_norm`. A `max_norm` of 0 is no limit."""
    norm = total_squared_norm.sqrt() + 1e-6
    return (norm / (max_norm or math.inf)).clamp(min=1.0).float()


def _norms_by_tensor(gradients: list[Tensor]) -> Tensor:
    norms: list[Tensor] = []
    for dtype in (torch.float32, torch.bfloat16):  # the fused kernel takes one dtype at a time
        alike = [gradient for gradient in gradients if gradient.dtype == dtype]
        if alike:
            norms += private_apis.foreach_norm(alike, 2, torch.float32)
    return torch.stack(norms)


def _norms_by_row(gradients: list[Tensor]) -> Tensor:
    """The CPU's fp32 norm of a whole large tensor is off by enough to depend on how that is sharded."""
    return torch.cat([torch.linalg.vector_norm(gradient.float(), dim=-1).flatten() for gradient in gradients])

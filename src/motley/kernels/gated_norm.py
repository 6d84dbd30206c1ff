"""Mamba-2's gate and the RMS norm that follows it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.kernels.rows import widened


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, group_width: int, eps: float) -> Tensor:
    """`weight × rms_norm(x × silu(gate))` over each run of `group_width` channels. Both are [tokens, channels]."""
    gated = (widened(x) * F.silu(widened(gate))).unflatten(1, (x.shape[1] // group_width, group_width))
    normed = gated * torch.rsqrt(gated.square().mean(-1, keepdim=True) + eps)
    return (normed.flatten(1) * weight).to(x.dtype)

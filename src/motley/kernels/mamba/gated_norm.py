"""Mamba-2's gate and the RMS norm that follows it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.kernels.mamba.rows import widened
from motley.kernels.triton_operator import bf16_on_cuda, triton_operator

_in_triton = triton_operator(
    "gated_norm",
    "Tensor x, Tensor gate, Tensor weight, int group_width, float eps",
    forward_in="mamba.gated_norm_triton",
    backward_in="mamba.gated_norm_triton",
)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, group_width: int, eps: float) -> Tensor:
    """`weight × rms_norm(x × silu(gate))` over each run of `group_width` channels. Both are [tokens, channels]."""
    if x.shape[1] % group_width:
        raise ValueError(f"{x.shape[1]} channels are not whole groups of {group_width}")
    if bf16_on_cuda(x, gate) and group_width <= 16384:
        return _in_triton(x, gate, weight, group_width, eps)
    gated = (widened(x) * F.silu(widened(gate))).unflatten(1, (x.shape[1] // group_width, group_width))
    normed = gated * torch.rsqrt(gated.square().mean(-1, keepdim=True) + eps)
    return (normed.flatten(1) * weight).to(x.dtype)

"""Mamba-2's gate and the RMS norm that follows it. A gated delta net has the same two, with the norm first."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.kernels.mamba.common import at_least_fp32
from motley.kernels.triton_operator import bf16_on_cuda, differentiable_operator

TRITON_MAX_GROUP_WIDTH = 16384


def gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, group_width: int, eps: float, norm_first: bool = False
) -> Tensor:
    """`weight × rms_norm(x × silu(gate))` on [tokens, channels], with a norm for each `group_width` channels.

    With `norm_first`, it is `weight × rms_norm(x) × silu(gate)`.
    """
    channels = x.shape[1]
    if channels % group_width:
        raise ValueError(f"{channels} channels are not whole groups of {group_width}")
    if bf16_on_cuda(x, gate) and group_width <= TRITON_MAX_GROUP_WIDTH:
        return _in_triton(x, gate, weight, group_width, eps, norm_first)
    activated = F.silu(at_least_fp32(gate))
    if norm_first:
        y = _normed_by_group(at_least_fp32(x), group_width, eps) * activated
    else:
        y = _normed_by_group(at_least_fp32(x) * activated, group_width, eps)
    return (y * weight).to(x.dtype)


def _normed_by_group(x: Tensor, group_width: int, eps: float) -> Tensor:
    groups = x.unflatten(1, (x.shape[1] // group_width, group_width))
    return (groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + eps)).flatten(1)


def _triton_forward(*arguments: Any) -> Tensor:
    from motley.kernels.mamba import gated_norm_triton

    return gated_norm_triton.forward(*arguments)


def _triton_backward(*arguments: Any) -> list[Tensor]:
    from motley.kernels.mamba import gated_norm_triton

    return gated_norm_triton.backward(*arguments)


_in_triton = differentiable_operator(
    "gated_norm",
    "Tensor x, Tensor gate, Tensor weight, int group_width, float eps, bool norm_first",
    _triton_forward,
    _triton_backward,
)

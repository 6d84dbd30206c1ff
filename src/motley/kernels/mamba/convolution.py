"""Mamba-2's short causal convolution within each document of a pack."""

import torch.nn.functional as F
from torch import Tensor

from motley.kernels.documents import Documents
from motley.kernels.mamba.rows import positions_in_documents, widened
from motley.kernels.triton_operator import bf16_on_cuda, triton_operator

_in_triton = triton_operator(
    "causal_convolution",
    "Tensor x, Tensor weight, Tensor? bias, Tensor positions",
    forward_in="mamba.convolution_triton",
    backward_in="mamba.convolution_triton",
)


def causal_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents) -> Tensor:
    """SiLU of each channel's own convolution. `x` is [tokens, channels], `weight` [channels, width], oldest first."""
    positions = positions_in_documents(documents.starts, x.shape[0])
    if bf16_on_cuda(x) and weight.shape[1] <= 4:
        return _in_triton(x, weight.contiguous(), bias, positions)
    return _by_shifts(x, weight, bias, positions[:, None])


def _by_shifts(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor) -> Tensor:
    tokens, width = x.shape[0], weight.shape[1]
    padded, weight = F.pad(widened(x), (0, 0, width - 1, 0)), widened(weight)
    total = padded[width - 1 :] * weight[:, -1]
    for tap in range(width - 1):
        total = total + padded[tap : tap + tokens].masked_fill(positions < width - 1 - tap, 0) * weight[:, tap]
    return F.silu(total if bias is None else total + bias).to(x.dtype)

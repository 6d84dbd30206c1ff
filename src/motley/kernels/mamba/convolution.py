"""Mamba-2's short causal convolution within each document of a pack."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from motley.kernels.documents import Documents
from motley.kernels.mamba.common import at_least_fp32, positions_in_documents
from motley.kernels.triton_operator import bf16_on_cuda, differentiable_operator

TRITON_MAX_WIDTH = 4


def causal_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents) -> Tensor:
    """A depthwise convolution, then SiLU. `x` is [tokens, channels].

    `weight` is [channels, width], with the tap for the oldest token first.
    """
    positions = positions_in_documents(documents.starts, x.shape[0])
    if bf16_on_cuda(x) and weight.shape[1] <= TRITON_MAX_WIDTH:
        return _in_triton(x, weight.contiguous(), bias, positions)
    return _in_pytorch(x, weight, bias, positions[:, None])


def _in_pytorch(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor) -> Tensor:
    tokens = x.shape[0]
    width = weight.shape[1]
    padded = F.pad(at_least_fp32(x), (0, 0, width - 1, 0))
    weight = at_least_fp32(weight)
    total = padded[width - 1 :] * weight[:, -1]
    for tap in range(width - 1):
        delay = width - 1 - tap
        delayed = padded[tap : tap + tokens].masked_fill(positions < delay, 0)  # nothing from the document before
        total = total + delayed * weight[:, tap]
    if bias is not None:
        total = total + bias
    return F.silu(total).to(x.dtype)


def _triton_forward(*arguments: Any) -> Tensor:
    from motley.kernels.mamba import convolution_triton

    return convolution_triton.forward(*arguments)


def _triton_backward(*arguments: Any) -> list[Tensor]:
    from motley.kernels.mamba import convolution_triton

    return convolution_triton.backward(*arguments)


_in_triton = differentiable_operator(
    "causal_convolution", "Tensor x, Tensor weight, Tensor? bias, Tensor positions", _triton_forward, _triton_backward
)

"""Mamba-2's short causal convolution within each document of a pack."""

import torch.nn.functional as F
from torch import Tensor

from motley.kernels.documents import Documents
from motley.kernels.rows import positions_in_documents, widened


def causal_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents) -> Tensor:
    """SiLU of each channel's own convolution. `x` is [tokens, channels], `weight` [channels, width], oldest first."""
    return _by_shifts(x, weight, bias, documents.starts)


def _by_shifts(x: Tensor, weight: Tensor, bias: Tensor | None, starts: Tensor) -> Tensor:
    tokens, width = x.shape[0], weight.shape[1]
    positions = positions_in_documents(starts, tokens)[:, None]
    padded, weight = F.pad(widened(x), (0, 0, width - 1, 0)), widened(weight)
    total = padded[width - 1 :] * weight[:, -1]
    for tap in range(width - 1):
        total = total + padded[tap : tap + tokens].masked_fill(positions < width - 1 - tap, 0) * weight[:, tap]
    return F.silu(total if bias is None else total + bias).to(x.dtype)

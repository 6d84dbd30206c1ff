"""Helpers that Mamba-2's operators share."""

import torch
from torch import Tensor


def positions_in_documents(starts: Tensor, tokens: int) -> Tensor:
    """Each token's position within its document, as int32."""
    index = torch.arange(tokens, device=starts.device, dtype=starts.dtype)
    document = torch.searchsorted(starts, index, right=True) - 1
    return index - starts[document]


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

"""What the Mamba-2 kernels share about the rows of a pack."""

import torch
from torch import Tensor


def positions_in_documents(starts: Tensor, tokens: int) -> Tensor:
    """[tokens], int32: how many tokens of its own document precede each."""
    index = torch.arange(tokens, device=starts.device, dtype=starts.dtype)
    return index - starts[torch.searchsorted(starts, index, right=True) - 1]


def widened(tensor: Tensor) -> Tensor:
    """In fp32 at least."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

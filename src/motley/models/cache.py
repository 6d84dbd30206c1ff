"""What blocks remember of the tokens so far, for generation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from motley.kernels.attention import attention
from motley.kernels.documents import Documents


class Cache:
    """The first pass takes whole prompts as a pack; each later pass takes one token of every prompt."""

    def __init__(self, lengths: list[int], room: int, device: torch.device) -> None:
        self.shape = (len(lengths), max(lengths) + room)
        self.document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(device)
        self.held: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # attention's are [documents, length, heads, head_dim]

    def attend(
        self, block: nn.Module, qkv: tuple[Tensor, ...], positions: Tensor, documents: Documents, window: int | None
    ) -> Tensor:
        q, k, v = qkv
        if block not in self.held:
            keys, values = (own.new_zeros(*self.shape, *own.shape[1:]) for own in (k, v))
            self.held[block] = keys, values
            keys[self.document, positions], values[self.document, positions] = k, v
            return attention(q, k, v, documents, window)
        keys, values = self.held[block]
        each = torch.arange(len(q), device=q.device)
        keys[each, positions], values[each, positions] = k, v
        behind = positions[:, None] - torch.arange(self.shape[1], device=q.device)
        seen = (behind >= 0) & (behind < (window or self.shape[1]))
        keys, values = keys.transpose(1, 2), values.transpose(1, 2)
        attended = F.scaled_dot_product_attention(q[:, :, None], keys, values, seen[:, None, None], enable_gqa=True)
        return attended[:, :, 0]

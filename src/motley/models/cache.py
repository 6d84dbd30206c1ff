"""What blocks remember of the tokens so far, for generation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from motley.kernels.attention import attention
from motley.kernels.documents import Documents


class Cache:
    """The first pass takes whole prompts as a pack. Each later pass takes one token of every prompt."""

    def __init__(self, lengths: list[int], new_tokens: int, device: torch.device) -> None:
        self.prompts = len(lengths)
        self.capacity = max(lengths) + new_tokens
        self.prompt_of_token = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(device)
        self.held: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # by block

    def attend(
        self, block: nn.Module, qkv: tuple[Tensor, ...], positions: Tensor, documents: Documents, window: int | None
    ) -> Tensor:
        """Attention with a key/value cache of [prompts, capacity, heads, head_dim]."""
        q, k, v = qkv
        if block not in self.held:
            keys = k.new_zeros(self.prompts, self.capacity, *k.shape[1:])
            values = v.new_zeros(self.prompts, self.capacity, *v.shape[1:])
            keys[self.prompt_of_token, positions] = k
            values[self.prompt_of_token, positions] = v
            self.held[block] = keys, values
            return attention(q, k, v, documents, window)

        keys, values = self.held[block]
        prompts = torch.arange(self.prompts, device=q.device)
        keys[prompts, positions] = k
        values[prompts, positions] = v
        distance = positions[:, None] - torch.arange(self.capacity, device=q.device)
        visible = (distance >= 0) & (distance < (window or self.capacity))
        attended = F.scaled_dot_product_attention(
            q[:, :, None], keys.transpose(1, 2), values.transpose(1, 2), visible[:, None, None], enable_gqa=True
        )
        return attended[:, :, 0]

"""Rotary position embedding, with transformers' scalings."""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from motley.kernels.documents import to_device

Angles = tuple[Tensor, Tensor]  # cosines, and the sines of a head's two halves: [tokens, 1, 1 or 2, head_dim / 2]
BY_LENGTH = ("dynamic", "longrope")


class Rotary:
    def __init__(self, config: PreTrainedConfig, head_dim: int) -> None:
        self.config, self.head_dim = config, head_dim
        self.kind = config.rope_parameters["rope_type"]
        self.base, self.gain = self._frequencies(None)

    def _frequencies(self, length: int | None) -> tuple[Tensor, float]:
        if self.kind != "default":
            return ROPE_INIT_FUNCTIONS[self.kind](self.config, torch.device("cpu"), seq_len=length)
        exponents = torch.arange(0, self.head_dim, 2, dtype=torch.float32) / self.head_dim
        return 1.0 / self.config.rope_parameters["rope_theta"] ** exponents, 1.0

    def angles(self, positions: Tensor, document_lengths: np.ndarray) -> Angles:
        """Both arguments are [tokens]. Scalings that depend on length go by each document's own, not the pack's."""
        if self.kind in BY_LENGTH:
            lengths, which = np.unique(document_lengths, return_inverse=True)
            table = torch.stack([self._frequencies(length)[0] for length in lengths.tolist()])
            frequencies = to_device(table, positions.device)[to_device(which, positions.device)]
        else:
            frequencies = to_device(self.base, positions.device)
        turns = (positions[:, None].float() * frequencies)[:, None, None]
        sines = turns.sin() * self.gain
        return turns.cos() * self.gain, torch.cat([-sines, sines], dim=2)


def rotate(x: Tensor, angles: Angles) -> Tensor:
    """`x` is [tokens, heads, head_dim]."""
    halves, (cos, sin) = x.float().unflatten(-1, (2, -1)), angles
    return (halves * cos + halves.flip(-2) * sin).flatten(-2).to(x.dtype)

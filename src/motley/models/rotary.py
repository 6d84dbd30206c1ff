"""Rotary position embedding, with transformers' scalings."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from motley.kernels.documents import to_device

Angles = tuple[Tensor, Tensor]  # cosines, and the sines of a head's two halves: [tokens, 1, 1 or 2, head_dim / 2]
AxesOf = Callable[[PreTrainedConfig, int], list[int]]
BY_LENGTH = ("dynamic", "longrope")  # scalings whose frequencies depend on a sample's length


class Rotary:
    def __init__(self, config: PreTrainedConfig, head_dim: int, axes: AxesOf | None = None) -> None:
        """`head_dim` counts the channels that are rotated. `axes` is `Family.rotary_axes`."""
        self.config = config
        self.head_dim = head_dim
        self.axis_of_frequency = np.array(axes(config, head_dim // 2)) if axes else None
        self.kind = config.rope_parameters["rope_type"]
        self.frequencies, self.attention_factor = self._frequencies(None)

    def _frequencies(self, length: int | None) -> tuple[Tensor, float]:
        """The inverse frequencies, and the factor on cosines and sines."""
        if self.kind != "default":
            return ROPE_INIT_FUNCTIONS[self.kind](self.config, torch.device("cpu"), seq_len=length)
        exponents = torch.arange(0, self.head_dim, 2, dtype=torch.float32) / self.head_dim
        return 1.0 / self.config.rope_parameters["rope_theta"] ** exponents, 1.0

    def angles(self, positions: Tensor, document_lengths: np.ndarray) -> Angles:
        """`positions` is [tokens], or [tokens, 3] with three axes.

        Scalings that depend on length go by each token's `document_lengths`, not by the pack's.
        """
        if self.kind in BY_LENGTH:
            lengths, length_of_token = np.unique(document_lengths, return_inverse=True)
            by_length = torch.stack([self._frequencies(length)[0] for length in lengths.tolist()])
            frequencies = to_device(by_length, positions.device)[to_device(length_of_token, positions.device)]
        else:
            frequencies = to_device(self.frequencies, positions.device)
        by_frequency = positions[:, None]
        if positions.dim() == 2:
            assert self.axis_of_frequency is not None
            by_frequency = positions[:, to_device(self.axis_of_frequency, positions.device)]
        return angles_of(by_frequency.float() * frequencies, self.attention_factor)


def angles_of(radians: Tensor, factor: float = 1.0) -> Angles:
    """`radians` is [tokens, head_dim / 2]."""
    radians = radians[:, None, None]
    sines = radians.sin() * factor
    return radians.cos() * factor, torch.cat([-sines, sines], dim=2)


def rotate(x: Tensor, angles: Angles) -> Tensor:
    """`x` is [tokens, heads, head_dim]. The angles may be for its first channels only."""
    cosines, sines = angles
    rotary_dim = 2 * cosines.shape[-1]
    if rotary_dim < x.shape[-1]:
        return torch.cat([rotate(x[..., :rotary_dim], angles), x[..., rotary_dim:]], dim=-1)
    halves = x.float().unflatten(-1, (2, -1))
    rotated = halves * cosines + halves.flip(-2) * sines
    return rotated.flatten(-2).to(x.dtype)

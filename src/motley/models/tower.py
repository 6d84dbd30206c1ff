"""A tower is an encoder with its projector: what turns media into rows of the LLM's input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from motley.kernels.documents import take_rows
from motley.models.blueprint import Network
from motley.models.connectors.connector import Connector, ConnectorBlueprint
from motley.models.encoders.protocol import EncoderBlueprint, Patches, on_device


@dataclass(frozen=True)
class Tower:
    encoder: EncoderBlueprint
    projector: ConnectorBlueprint

    def rows(self, width: int, height: int) -> int:
        """How many of the LLM's tokens an item of this size takes."""
        return self.projector.rows(self.encoder.patches(width, height))

    def sequences(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For items that take so many of the LLM's tokens: how many sequences the encoder runs, and how long."""
        return self.encoder.sequences(rows * self.projector.merge**self.projector.axes)


class TowerModel(nn.Module):
    """The two networks at work, in training, in generation and in an export alike.

    Training calls the halves apart, since it may prefetch the encoder's features, or find them in a cache.
    """

    def __init__(self, encoder: Network, projector: Network) -> None:
        super().__init__()
        assert isinstance(projector, Connector)
        self.encoder = encoder
        self.projector = projector

    def encode(self, prepared: Mapping[str, Any], device: torch.device) -> Tensor:
        """From what the encoder's `prepare` has returned to [features, the encoder's width]."""
        return self.encoder(**on_device(prepared, device))

    def project(self, features: Tensor, grids: Sequence[Patches], rows: np.ndarray | None = None) -> Tensor:
        """[rows, the LLM's width]: all of them, or those that are named, in that order."""
        merged = self.projector.merge(features, grids)
        return self.projector(merged if rows is None else take_rows(merged, rows))

    def forward(self, prepared: Mapping[str, Any], grids: Sequence[Patches], device: torch.device) -> Tensor:
        return self.project(self.encode(prepared, device), grids)

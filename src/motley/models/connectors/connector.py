"""A connector turns an encoder's features into rows of the LLM's input. The recipe calls it the projector."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from motley.models.blueprint import Blueprint, Fill, Network, Shape, normal
from motley.models.source import Source
from motley.schedule.media_layout import Patches


class Connector(Network):
    """Its `forward` takes merged rows, and treats each by itself."""

    shardable = False  # it is small, and each of the encoder's tensor ranks projects a share of the rows

    @abstractmethod
    def merge(self, features: Tensor, grids: Sequence[Patches]) -> Tensor:
        """Joins neighbouring features into one row for each of the LLM's tokens. It has no weights."""


class ConnectorBlueprint(Blueprint):
    outputs: int  # the width of its rows: the LLM's, or a multiple if later layers take features too
    merge: int  # so many neighbours along each axis become one row
    source: Source | None  # of its weights, unless they start anew
    axes: int = 2  # along which neighbours are merged: 1 for audio

    @abstractmethod
    def build(self) -> Connector: ...

    def rows(self, patches: Patches) -> int:
        """How many of the LLM's tokens an item takes."""
        return math.ceil(math.prod(patches) / self.merge**self.axes)

    def fresh(self, name: str, shape: Shape, seed: int) -> Fill:
        if len(shape) == 2:  # with the variance of torch's default
            return normal(shape, 1 / math.sqrt(3 * shape[1]), seed)
        return super().fresh(name, shape, seed)


def pixel_shuffle(features: Tensor, grids: Sequence[Patches], factor: int) -> Tensor:
    """Each square of `factor × factor` features becomes one row. Neighbouring items of one size are done together."""
    runs = [(len(list(run)), rows, columns) for (rows, columns), run in groupby(grids)]
    pieces = features.split([math.prod(run) for run in runs])
    merged = []
    for piece, (items, rows, columns) in zip(pieces, runs, strict=True):
        squares = piece.reshape(items * rows // factor, factor, columns // factor, -1).transpose(1, 2)
        merged.append(squares.reshape(-1, factor * factor * features.shape[1]))
    return torch.cat(merged)

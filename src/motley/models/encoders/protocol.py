"""What Motley needs of an encoder."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from motley.errors import MotleyError, divisors, either
from motley.kernels.documents import to_device
from motley.models.blueprint import Blueprint
from motley.models.source import Source

Patches = tuple[int, int]  # rows and columns of an item's features


class EncoderBlueprint(Blueprint):
    """`build` gives a network that takes the results of `prepare` by name, and returns `[features, width]`:
    each item's grid of features row by row, one item after the other. No item may affect another's features.
    """

    source: Source
    width: int
    modality = "image"
    rate = 16_000  # of the clips that an audio encoder is given
    attention_parity: int | None = None  # if attention spans an item: the LLM's tokens at which that doubles its cost

    # A built-in blueprint's author raises this whenever a change to its code, or to code that it shares with others,
    # changes its features. Features that were cached before are then made again.
    version: ClassVar[int | None] = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "version" not in vars(cls):
            cls.version = None  # a version speaks for one class's code, so it is not inherited

    def code_version(self) -> str | None:
        """Names the code that makes a built-in encoder's features, such as "siglip/1".

        It is None for a user's own encoder, whose source the feature cache hashes instead.
        """
        return None

    @abstractmethod
    def patches(self, width: int, height: int, /) -> Patches:
        """The grid of features for an image of this size; or one row, for a clip of so many frames at such a rate."""

    @abstractmethod
    def prepare(self, items: Sequence[Any], /) -> Mapping[str, Any]:
        """One batch from upright RGB images, or from mono clips as arrays. Runs in the data workers.

        Each item is decoded when it is taken from `items`, so go through them once, and reduce each before the next.
        Arrays reach the network as tensors on its device, and lists as they are.
        """

    def sequences(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For the planner: how many sequences the layers run for items with so many features, and of what length."""
        return np.ones_like(features), features

    def small_size(self) -> tuple[int, int]:
        """Of the blank item that a replica without any runs."""
        return (self.rate // 10, self.rate) if self.modality == "audio" else (32, 32)

    def fit(self, merge: int) -> None:
        """Called once, with how many neighbours the projector merges along each axis."""
        rows, columns = self.patches(1, 1)
        if self.modality == "image" and (rows % merge or columns % merge):
            key = self.source.key
            raise MotleyError(
                f"{key}.projector.merge: {merge} does not divide the encoder's {rows} × {columns} patches; "
                f"use {either(divisors(rows))}, or change {key}.image_size"
            )


def on_device(prepared: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    return {
        name: to_device(own, device) if isinstance(own, np.ndarray | Tensor) else own for name, own in prepared.items()
    }

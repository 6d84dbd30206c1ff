"""What Motley needs of an encoder."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from PIL.Image import Image

from motley.models.blueprint import Blueprint
from motley.models.source import Source

Patches = tuple[int, int]  # rows and columns of an item's features


class EncoderBlueprint(Blueprint):
    """`build` gives a network that takes the arrays of `prepare` by name, and returns `[features, width]`:
    each item's grid of features row by row, one item after the other. No item may affect another's features.
    """

    source: Source
    width: int

    @abstractmethod
    def patches(self, width: int, height: int) -> Patches:
        """The grid of features for an image of this size."""

    @abstractmethod
    def prepare(self, images: Sequence[Image]) -> dict[str, np.ndarray]:
        """One batch from upright RGB images. Runs in the data workers."""

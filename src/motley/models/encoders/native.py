"""Vision transformers at native resolution: each image keeps a size of its own, and the images are packed."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers import PreTrainedConfig

from motley.errors import MotleyError
from motley.kernels.documents import Documents, to_device
from motley.models.encoders.protocol import Patches
from motley.models.encoders.resolution import closest_grid
from motley.models.encoders.vision import ImageBlueprint, VisionBlueprint, VisionFamily, VisionTower
from motley.models.source import Source
from motley.recipe import Encoder
from motley.schedule.packs import ATTENTION_PACE
from motley.schedule.sizes import ragged_range


def image_blueprint(
    family: VisionFamily, source: Source, config: PreTrainedConfig, settings: Encoder
) -> ImageBlueprint:
    """With `max_tokens`, an image keeps its aspect ratio: at native resolution if the family can, and else in tiles."""
    has_fixed_size = family.embed is None
    if has_fixed_size and settings.min_tokens and not settings.max_tokens:
        raise MotleyError(f"{source.key}.max_tokens: is required with min_tokens")
    if family.pack_layer and (settings.max_tokens or not has_fixed_size):
        return NativeBlueprint(family, source, config, settings)
    return VisionBlueprint(family, source, config, settings)


class NativeTower(VisionTower):
    def forward(self, pixels: Tensor, sizes: Sequence[Sequence[int]]) -> Tensor:  # type: ignore[override]
        """`pixels` holds the bytes of one [height, width, 3] after the other, and `sizes` their heights and widths."""
        # Neighbours of one size are embedded as a batch.
        batch_shapes = [(len(list(run)), *size, 3) for size, run in groupby(sizes)]
        pieces = pixels.split([math.prod(shape) for shape in batch_shapes])
        batches = []  # of [images, tokens, width]
        for piece, shape in zip(pieces, batch_shapes, strict=True):
            batches.append(self.embed(piece.view(shape).permute(0, 3, 1, 2)))
        lengths = [batch.shape[1] for batch in batches for _ in range(len(batch))]
        hidden = torch.cat([batch.flatten(0, 1) for batch in batches])

        features = self.run_layers(hidden, Documents.of(lengths, hidden.device))
        if not self.dropped_tokens:
            return features
        kept_rows = np.flatnonzero(ragged_range(np.array(lengths)) >= self.dropped_tokens)
        return features.index_select(0, to_device(kept_rows, hidden.device))


class NativeBlueprint(ImageBlueprint):
    version = 1

    def __init__(self, family: VisionFamily, source: Source, config: PreTrainedConfig, settings: Encoder) -> None:
        super().__init__(family, source, config, settings)
        if settings.image_size:
            raise MotleyError(f"{source.key}.image_size: each image gets its own size here; set max_tokens alone")
        self.merge = 1

    def code_version(self) -> str | None:
        version = super().code_version()
        return None if version is None else f"native-{version}"  # some families serve `VisionBlueprint` too

    def fit(self, merge: int) -> None:
        self.merge = merge
        self.attention_parity = max(round(6 * self.config.hidden_size * ATTENTION_PACE / merge**2), 1)

    def _token_bounds(self) -> tuple[int, int]:
        """The fewest and the most of an image. Without `max_tokens`, about as many as the image processor gives."""
        if self.max_tokens:
            return self.min_tokens or 1, self.max_tokens
        most = max(self.preprocessor.image_processor.max_num_patches // self.merge**2, self.min_tokens or 1)
        three_quarters = -(-3 * most // 4)
        return self.min_tokens or three_quarters, most

    def patches(self, width: int, height: int) -> Patches:
        rows, columns = closest_grid(width, height, self.config.patch_size * self.merge, *self._token_bounds())
        return rows * self.merge, columns * self.merge

    def sequences(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.ones_like(features), features + self.class_tokens

    def prepare(self, images: Sequence[Image]) -> dict[str, Any]:
        resized = [self._resized(image) for image in images]
        sizes = [list(pixels.shape[:2]) for pixels in resized]
        return {"pixels": np.concatenate([pixels.ravel() for pixels in resized]), "sizes": sizes}

    def _resized(self, image: Image) -> np.ndarray:
        rows, columns = self.patches(*image.size)
        size = (columns * self.config.patch_size, rows * self.config.patch_size)
        return np.asarray(image.resize(size, self.preprocessor.resample))

    def build(self) -> NativeTower:
        return NativeTower(self.model(), self, self.family.pack_layer)

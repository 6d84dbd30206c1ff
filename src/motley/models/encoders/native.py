"""Vision transformers that take each image at a size of its own."""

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
from motley.models.encoders.resolution import grid
from motley.models.encoders.vision import ImageBlueprint, VisionBlueprint, VisionFamily, VisionTower
from motley.models.source import Source
from motley.recipe import Encoder
from motley.schedule.packs import ATTENTION_PACE
from motley.schedule.sizes import ragged_range


def image_blueprint(
    family: VisionFamily, source: Source, config: PreTrainedConfig, settings: Encoder
) -> ImageBlueprint:
    """With bounds on its tokens, an image keeps its shape: natively where the family can, and else in tiles."""
    has_square = family.embed is None
    if has_square and settings.min_tokens and not settings.max_tokens:
        raise MotleyError(f"{source.key}.max_tokens: is required with min_tokens")
    native = family.packed and (settings.max_tokens or not has_square)
    return (NativeBlueprint if native else VisionBlueprint)(family, source, config, settings)


class NativeTower(VisionTower):
    def forward(self, pixels: Tensor, sizes: Sequence[Sequence[int]]) -> Tensor:  # type: ignore[override]
        """`pixels` holds the bytes of one [height, width, 3] after the other."""
        runs = [(len(list(run)), *size) for size, run in groupby(sizes)]
        pieces = pixels.split([3 * items * height * width for items, height, width in runs])
        images = (piece.view(*run, 3).permute(0, 3, 1, 2) for piece, run in zip(pieces, runs, strict=True))
        batches = list(map(self.embedded, images))
        lengths = [batch.shape[1] for batch in batches for _ in range(len(batch))]
        hidden = torch.cat([batch.flatten(0, 1) for batch in batches])
        features = self.tapped(hidden, Documents.of(lengths, hidden.device))
        kept = np.flatnonzero(ragged_range(np.array(lengths)) >= self.dropped)
        return features.index_select(0, to_device(kept, hidden.device)) if self.dropped else features


class NativeBlueprint(ImageBlueprint):
    version = 1

    def __init__(self, family: VisionFamily, source: Source, config: PreTrainedConfig, settings: Encoder) -> None:
        super().__init__(family, source, config, settings)
        if settings.image_size:
            raise MotleyError(f"{source.key}.image_size: each image gets its own size here; set max_tokens alone")
        self.dropped = self.class_tokens
        self.merge, self.bounds = 1, (1, 1)

    def code_version(self) -> str | None:
        version = super().code_version()
        return None if version is None else f"native-{version}"  # some families serve `VisionBlueprint` too

    def fit(self, merge: int) -> None:
        """Without bounds of the recipe's, an image gets about as many patches as the image processor would give it."""
        most = self.max_tokens or max(self.pixels.processor.max_num_patches // merge**2, self.min_tokens or 1)
        least = self.min_tokens or (1 if self.max_tokens else -(-3 * most // 4))
        self.merge, self.bounds = merge, (least, most)
        self.attention_parity = max(round(6 * self.config.hidden_size * ATTENTION_PACE / merge**2), 1)

    def patches(self, width: int, height: int) -> Patches:
        rows, columns = grid(width, height, self.config.patch_size * self.merge, *self.bounds)
        return rows * self.merge, columns * self.merge

    def sequences(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.ones_like(features), features + self.class_tokens

    def prepare(self, images: Sequence[Image]) -> dict[str, Any]:
        resized = [self._resized(image) for image in images]
        sizes = [list(pixels.shape[:2]) for pixels in resized]
        return {"pixels": np.concatenate([pixels.ravel() for pixels in resized]), "sizes": sizes}

    def _resized(self, image: Image) -> np.ndarray:
        height, width = (count * self.config.patch_size for count in self.patches(*image.size))
        return np.asarray(image.resize((width, height), self.pixels.resample))

    def build(self) -> NativeTower:
        return NativeTower(self.model(), self, packed=True)

"""Vision transformers of a fixed input size, as transformers builds them. An image is one square, or several tiles."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from motley.errors import MotleyError
from motley.models.blueprint import Fill, Shape, whole
from motley.models.encoders.layered import EncoderFamily, Layered, LayeredBlueprint
from motley.models.encoders.pixels import Pixels
from motley.models.encoders.protocol import Patches
from motley.models.encoders.resolution import grid
from motley.models.source import Source, StoredTensor
from motley.recipe import Encoder


@dataclass(frozen=True, kw_only=True)
class VisionFamily(EncoderFamily):
    processor: str  # the image processor for a folder that has none
    class_tokens: int | str  # or the config's field for it
    positions: str | None  # the position table, unless the model fits it to each input itself
    before_layers: str | None = None  # a module between the embeddings and the first layer
    normaliser: str | None = None  # a module that normalises pixels in the image processor's place
    fixed: tuple[tuple[str, object], ...] = ()  # config fields
    packed: Callable[[Any, int], nn.Module] | None = None  # its layer for images of any size, if it takes them
    embed: Callable[[Any, Tensor], Tensor] | None = None  # for embeddings that take no images as they are


class VisionTower(Layered):
    """Its features are transformers' `hidden_states[layer]` without class tokens: before any final norm."""

    scale: Tensor
    shift: Tensor

    def __init__(self, model: PreTrainedModel, blueprint: "ImageBlueprint", packed: bool = False) -> None:
        super().__init__(model, blueprint.taps, blueprint.family.packed if packed else None)
        self.family, self.dropped, pixels = blueprint.family, blueprint.dropped, blueprint.pixels
        self.register_buffer("scale", torch.tensor(pixels.scale, dtype=torch.float32), persistent=False)
        self.register_buffer("shift", torch.tensor(pixels.shift, dtype=torch.float32), persistent=False)
        takes_mask = self.used and "attention_mask" in inspect.signature(self.used[0].forward).parameters
        self.mask = (None,) if takes_mask else ()

    def embedded(self, pixels: Tensor) -> Tensor:
        """`pixels` is [items, 3, height, width] in bytes."""
        embeddings = self.model.embeddings
        pixels = pixels * self.scale + self.shift
        if self.family.normaliser:
            pixels = self.model.get_submodule(self.family.normaliser)(pixels)
        pixels = pixels.to(next(embeddings.parameters()).dtype)
        hidden = self.family.embed(embeddings, pixels) if self.family.embed else embeddings(pixels)
        return self.model.get_submodule(self.family.before_layers)(hidden) if self.family.before_layers else hidden

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.tapped(self.embedded(pixels), *self.mask)[:, self.dropped :]
        return features.flatten(0, 1).clone()  # FSDP warns of a view


class ImageBlueprint(LayeredBlueprint):
    """What does not depend on how images are sized."""

    family: VisionFamily

    def __init__(self, family: VisionFamily, source: Source, config: PreTrainedConfig, settings: Encoder) -> None:
        super().__init__(family, source, config, settings)
        self.pixels = Pixels(source, family.processor, not family.normaliser)
        self.min_tokens, self.max_tokens = settings.min_tokens, settings.max_tokens
        for field, value in family.fixed:
            setattr(config, field, value)
        count = family.class_tokens
        self.class_tokens: int = getattr(config, count) if isinstance(count, str) else count
        self.dropped = self.class_tokens  # leading features; a stock model's projector was trained on its own choice

    def save_processor(self, folder: Path) -> None:
        self.pixels.processor.save_pretrained(folder)


class VisionBlueprint(ImageBlueprint):
    version = 1

    def __init__(self, family: VisionFamily, source: Source, config: PreTrainedConfig, settings: Encoder) -> None:
        super().__init__(family, source, config, settings)
        self.pixels.to_square(settings.image_size, config.image_size)
        self.side = self.pixels.size // config.patch_size
        if not self.side:
            raise MotleyError(f"{source.key}.image_size: must be at least one patch, {config.patch_size} pixels")
        self.stored_side = config.image_size // config.patch_size
        if family.positions:
            config.image_size = self.pixels.size
        self.tiles: tuple[int, int] | None = None  # the least and the most of an image

    def fit(self, merge: int) -> None:
        super().fit(merge)
        if self.max_tokens:
            each = math.prod(self.patches(1, 1)) // merge**2
            self.tiles = -(-(self.min_tokens or 1) // each), self.max_tokens // each
            if self.tiles[0] > self.tiles[1]:
                raise MotleyError(
                    f"{self.source.key}.max_tokens: a tile takes {each} tokens, so it must be at least "
                    f"{self.tiles[0] * each}"
                )

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        return grid(width, height, self.pixels.size, *self.tiles) if self.tiles else (1, 1)

    def patches(self, width: int, height: int) -> Patches:
        """Tiles stand below each other."""
        extra, tiles = self.class_tokens - self.dropped, math.prod(self._grid(width, height))
        return (tiles, self.side**2 + extra) if extra else (tiles * self.side, self.side)

    def sequences(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        length = self.side**2 + self.class_tokens
        return features // (length - self.dropped), np.full_like(features, length)

    def prepare(self, images: Sequence[Image]) -> dict[str, np.ndarray]:
        if self.tiles:
            return {"pixels": np.concatenate([self.pixels.tiles(image, *self._grid(*image.size)) for image in images])}
        return {"pixels": self.pixels(images)}

    def build(self) -> VisionTower:
        return VisionTower(self.model(), self)

    def pretrained(self, name: str, shape: Shape) -> Fill | None:
        if self.from_files and name == self.family.positions and self.side != self.stored_side:
            return lambda box: self._resampled(self._tensors[name])[box]
        return super().pretrained(name, shape)

    def _resampled(self, stored: StoredTensor) -> Tensor:
        """The position table for another image size, interpolated as transformers does it."""
        table = stored.read(whole(stored.shape)).float()
        classes, patches = table.flatten(0, -2).tensor_split([self.class_tokens])
        square = patches.T.unflatten(1, (math.isqrt(len(patches)), -1))[None]
        resized = F.interpolate(square, size=(self.side, self.side), mode="bicubic", align_corners=False)
        return torch.cat([classes, resized[0].flatten(1).T]).reshape(*table.shape[:-2], -1, table.shape[-1])

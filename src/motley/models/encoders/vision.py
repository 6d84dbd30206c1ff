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
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from motley.errors import MotleyError
from motley.models.blueprint import Fill, Shape, whole
from motley.models.encoders.layered import EncoderFamily, LayeredBlueprint, LayeredEncoder, PackLayer
from motley.models.encoders.pixels import ImagePreprocessor
from motley.models.encoders.protocol import Patches
from motley.models.encoders.resolution import closest_grid
from motley.models.source import Source, StoredTensor
from motley.recipe import Encoder


@dataclass(frozen=True, kw_only=True)
class VisionFamily(EncoderFamily):
    default_processor: str  # the class of image processor for a folder that has none
    class_tokens: int | str  # their number, or the config's field that holds it
    position_table: str | None  # that weight's name, unless the model interpolates it for each input itself
    before_layers: str | None = None  # a module between the embeddings and the first layer
    normaliser: str | None = None  # a module that normalises pixels in the image processor's place
    config_overrides: tuple[tuple[str, object], ...] = ()
    pack_layer: PackLayer | None = None  # for a family that takes images at native resolution
    embed: Callable[[Any, Tensor], Tensor] | None = None  # replaces the call of embeddings that take no plain images


class VisionTower(LayeredEncoder):
    """Its features are transformers' `hidden_states[layer]`, which come before any final norm, less dropped tokens."""

    scale: Tensor
    shift: Tensor

    def __init__(
        self, model: PreTrainedModel, blueprint: "ImageBlueprint", pack_layer: PackLayer | None = None
    ) -> None:
        super().__init__(model, blueprint.feature_layers, pack_layer)
        self.family = blueprint.family
        self.dropped_tokens = blueprint.dropped_tokens
        preprocessor = blueprint.preprocessor
        self.register_buffer("scale", torch.tensor(preprocessor.scale, dtype=torch.float32), persistent=False)
        self.register_buffer("shift", torch.tensor(preprocessor.shift, dtype=torch.float32), persistent=False)
        layers = self.used_layers
        takes_mask = layers and "attention_mask" in inspect.signature(layers[0].forward).parameters
        self.layer_arguments = (None,) if takes_mask else ()

    def embed(self, pixels: Tensor) -> Tensor:
        """From [images, 3, height, width] in bytes to the first layer's input, [images, tokens, width]."""
        family = self.family
        embeddings = self.model.embeddings
        pixels = pixels * self.scale + self.shift
        if family.normaliser:
            pixels = self.model.get_submodule(family.normaliser)(pixels)
        pixels = pixels.to(next(embeddings.parameters()).dtype)
        hidden = family.embed(embeddings, pixels) if family.embed else embeddings(pixels)
        if family.before_layers:
            hidden = self.model.get_submodule(family.before_layers)(hidden)
        return hidden

    def forward(self, pixels: Tensor) -> Tensor:
        hidden = self.run_layers(self.embed(pixels), *self.layer_arguments)
        return hidden[:, self.dropped_tokens :].flatten(0, 1).clone()


class ImageBlueprint(LayeredBlueprint):
    """What the blueprints for a fixed size and for native resolution share."""

    family: VisionFamily

    def __init__(self, family: VisionFamily, source: Source, config: PreTrainedConfig, settings: Encoder) -> None:
        super().__init__(family, source, config, settings)
        self.preprocessor = ImagePreprocessor(source, family.default_processor, normalise=not family.normaliser)
        self.min_tokens = settings.min_tokens
        self.max_tokens = settings.max_tokens
        for field, value in family.config_overrides:
            setattr(config, field, value)
        count_or_field = family.class_tokens
        self.class_tokens: int = getattr(config, count_or_field) if isinstance(count_or_field, str) else count_or_field
        # The leading tokens that are left out of the features. A published VLM may have a choice of its own.
        self.dropped_tokens = self.class_tokens

    def save_processor(self, folder: Path) -> None:
        self.preprocessor.image_processor.save_pretrained(folder)


class VisionBlueprint(ImageBlueprint):
    version = 1

    def __init__(self, family: VisionFamily, source: Source, config: PreTrainedConfig, settings: Encoder) -> None:
        super().__init__(family, source, config, settings)
        self.preprocessor.fix_size(settings.image_size, config.image_size)
        self.side = self.preprocessor.size // config.patch_size  # of a tile, in patches
        if not self.side:
            raise MotleyError(f"{source.key}.image_size: must be at least one patch, {config.patch_size} pixels")
        self.pretrained_side = config.image_size // config.patch_size
        if family.position_table:
            config.image_size = self.preprocessor.size
        self.tiles: tuple[int, int] | None = None  # the fewest and the most for an image, if images are tiled

    def fit(self, merge: int) -> None:
        super().fit(merge)
        if not self.max_tokens:
            return
        tile_tokens = math.prod(self.patches(1, 1)) // merge**2
        min_tiles = -(-(self.min_tokens or 1) // tile_tokens)
        max_tiles = self.max_tokens // tile_tokens
        if min_tiles > max_tiles:
            raise MotleyError(
                f"{self.source.key}.max_tokens: a tile takes {tile_tokens} tokens, so it must be at least "
                f"{min_tiles * tile_tokens}"
            )
        self.tiles = (min_tiles, max_tiles)

    def _tile_grid(self, width: int, height: int) -> tuple[int, int]:
        return closest_grid(width, height, self.preprocessor.size, *self.tiles) if self.tiles else (1, 1)

    def patches(self, width: int, height: int) -> Patches:
        """Tiles stand below each other. A tile whose features are not just its square of patches makes one row."""
        tiles = math.prod(self._tile_grid(width, height))
        extra_tokens = self.class_tokens - self.dropped_tokens
        if extra_tokens:
            return tiles, self.side**2 + extra_tokens
        return tiles * self.side, self.side

    def sequences(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        length = self.side**2 + self.class_tokens
        tiles = features // (length - self.dropped_tokens)
        return tiles, np.full_like(features, length)

    def prepare(self, images: Sequence[Image]) -> dict[str, np.ndarray]:
        if not self.tiles:
            return {"pixels": self.preprocessor.squares(images)}
        tiles = [self.preprocessor.tiles(image, *self._tile_grid(*image.size)) for image in images]
        return {"pixels": np.concatenate(tiles)}

    def build(self) -> VisionTower:
        return VisionTower(self.model(), self)

    def pretrained(self, name: str, shape: Shape) -> Fill | None:
        if self.from_files and name == self.family.position_table and self.side != self.pretrained_side:
            return lambda box: self._interpolated_positions(self._tensors[name])[box]
        return super().pretrained(name, shape)

    def _interpolated_positions(self, stored: StoredTensor) -> Tensor:
        """The position table for another image size, interpolated as transformers does it."""
        table = stored.read(whole(stored.shape)).float()  # [positions, width], perhaps after an axis of 1
        class_rows, patch_rows = table.flatten(0, -2).tensor_split([self.class_tokens])
        square = patch_rows.T.unflatten(1, (math.isqrt(len(patch_rows)), -1))[None]  # [1, width, side, side]
        resized = F.interpolate(square, size=(self.side, self.side), mode="bicubic", align_corners=False)
        rows = torch.cat([class_rows, resized[0].flatten(1).T])
        return rows.reshape(*table.shape[:-2], -1, table.shape[-1])

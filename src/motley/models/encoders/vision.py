"""Vision transformers of a fixed input size, as transformers builds them."""

import copy
import inspect
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel

from motley.errors import MotleyError
from motley.models.blueprint import Fill, Network, Shape, Stored, from_file, renamed, whole, without_weights
from motley.models.encoders.pixels import Pixels
from motley.models.encoders.protocol import EncoderBlueprint, Patches
from motley.models.fallback import layers_of
from motley.models.source import Source, StoredTensor
from motley.models.stock import STOCK_TYPES
from motley.recipe import Encoder


@dataclass(frozen=True)
class VisionFamily:
    """Weight names here are those of transformers' files, which stay the same from version to version."""

    processor: str  # the image processor for a folder that has none
    anchor: str  # a weight that only the vision tower has
    class_tokens: int | str  # or the config's field for it
    unused: str  # pattern of the weights past the last layer
    by_outputs: str  # patterns of the linear layers that tensor parallelism splits, one way or the other
    by_inputs: str
    positions: str | None  # the position table, unless the model fits it to each input itself
    before_layers: str | None = None  # a module between the embeddings and the first layer
    names: tuple[tuple[str, str], ...] = ()  # from names in memory to those in files
    normaliser: str | None = None  # a module that normalises pixels in the image processor's place
    optional: str | None = None  # pattern of the weights that files may leave at their first values
    joined: tuple[tuple[str, ...], str] = ((), "")  # weights that files hold as one, and its name
    in_files: tuple[tuple[str, str], ...] = ()  # where files have other names still
    fixed: tuple[tuple[str, object], ...] = ()  # config fields
    adjust: Callable[[PreTrainedModel], None] | None = None


class VisionTower(Network):
    """Its features are transformers' `hidden_states[layer]` without class tokens: before any final norm."""

    scale: Tensor
    shift: Tensor

    def __init__(self, model: PreTrainedModel, blueprint: "VisionBlueprint") -> None:
        super().__init__()
        self.model, pixels = model.eval(), blueprint.pixels  # no dropout
        self.family, self.taps, self.dropped = blueprint.family, blueprint.taps, blueprint.dropped
        self.register_buffer("scale", torch.tensor(pixels.scale, dtype=torch.float32), persistent=False)
        self.register_buffer("shift", torch.tensor(pixels.shift, dtype=torch.float32), persistent=False)
        self.used = list(layers_of(model, model.config.num_hidden_layers))[: max(self.taps)]
        takes_mask = self.used and "attention_mask" in inspect.signature(self.used[0].forward).parameters
        self.mask = (None,) if takes_mask else ()

    def blocks(self) -> list[nn.Module]:
        return self.used

    def forward(self, pixels: Tensor) -> Tensor:
        """`pixels` is [items, 3, height, width] in bytes."""
        embeddings = self.model.embeddings
        pixels = pixels * self.scale + self.shift
        if self.family.normaliser:
            pixels = self.model.get_submodule(self.family.normaliser)(pixels)
        hidden = embeddings(pixels.to(next(embeddings.parameters()).dtype))
        if self.family.before_layers:
            hidden = self.model.get_submodule(self.family.before_layers)(hidden)
        hidden = hidden.contiguous()  # so that one compiled program serves the first layer too
        tapped = {0: hidden} if 0 in self.taps else {}
        for number, layer in enumerate(self.used, start=1):
            hidden = layer(hidden, *self.mask)
            if number in self.taps:
                tapped[number] = hidden
        return torch.cat([tapped[tap][:, self.dropped :].flatten(0, 1) for tap in self.taps], dim=1)


class VisionBlueprint(EncoderBlueprint):
    def __init__(self, family: VisionFamily, source: Source, config: PreTrainedConfig, settings: Encoder) -> None:
        self.family, self.source, self.config = family, source, config
        self.from_files = settings.init == "pretrained"
        self.pixels = Pixels(source, family.processor, settings.image_size, config.image_size, not family.normaliser)
        self.side = self.pixels.size // config.patch_size
        if not self.side:
            raise MotleyError(f"{source.key}.image_size: must be at least one patch, {config.patch_size} pixels")
        self.stored_side = config.image_size // config.patch_size
        if family.positions:
            config.image_size = self.pixels.size
        for field, value in family.fixed:
            setattr(config, field, value)
        self.taps = self._taps(settings.feature_layer)
        count = family.class_tokens
        self.class_tokens: int = getattr(config, count) if isinstance(count, str) else count
        self.dropped = self.class_tokens  # leading features; a stock model's projector was trained on its own choice
        if source.config.model_type in STOCK_TYPES:
            self.dropped = int(source.config.vision_feature_select_strategy == "default")
        self.width, self.heads = config.hidden_size * len(self.taps), config.num_attention_heads

    def _taps(self, layer: int | None) -> tuple[int, ...]:
        """The hidden states that make the features, counted from the embeddings."""
        outer, depth = self.source.config, self.config.num_hidden_layers
        layers = layer if layer is not None else outer.vision_feature_layer if outer.model_type in STOCK_TYPES else -1
        layers = layers if isinstance(layers, list) else [layers]
        if not all(-depth - 1 <= number <= depth for number in layers):
            raise MotleyError(f"{self.source.key}.feature_layer: must be from {-depth - 1} to {depth}, not {layers}")
        return tuple(number % (depth + 1) for number in layers)

    def patches(self, width: int, height: int) -> Patches:
        extra = self.class_tokens - self.dropped
        return (1, self.side**2 + extra) if extra else (self.side, self.side)

    def prepare(self, images: Sequence[Image]) -> dict[str, np.ndarray]:
        return {"pixels": self.pixels(images)}

    def build(self) -> VisionTower:
        with without_weights():
            model = AutoModel.from_config(copy.deepcopy(self.config), attn_implementation="sdpa", dtype=torch.float32)
        if self.family.adjust:
            self.family.adjust(model)
        return VisionTower(model, self)

    def stable_name(self, name: str) -> str:
        return renamed(name.removeprefix("model."), self.family.names)

    def unused(self, name: str) -> bool:
        layer = re.match(r"encoder\.layers?\.(\d+)\.", name)
        return int(layer[1]) >= max(self.taps) if layer else bool(re.match(self.family.unused, name))

    def stored(self, name: str, shape: Shape) -> Stored:
        pieces, joined = self.family.joined
        for number, piece in enumerate(pieces):
            if piece in name:
                return Stored(renamed(name.replace(piece, joined), self.family.in_files), number * shape[0], True)
        return Stored(renamed(name, self.family.in_files))

    def pretrained(self, name: str, shape: Shape) -> Fill | None:
        if not self.from_files:
            return None
        stored = Stored(name) if name in self._tensors else self.stored(name, shape)
        optional = self.unused(name) or (self.family.optional and re.match(self.family.optional, name))
        if optional and stored.key not in self._tensors:
            return None
        if name == self.family.positions and self.side != self.stored_side:
            return lambda box: self._resampled(self._tensors[name])[box]
        return from_file(self.source, self._tensors, stored, shape)

    def _resampled(self, stored: StoredTensor) -> Tensor:
        """The position table for another image size, interpolated as transformers does it."""
        table = stored.read(whole(stored.shape)).float()
        classes, patches = table.flatten(0, -2).tensor_split([self.class_tokens])
        grid = patches.T.unflatten(1, (math.isqrt(len(patches)), -1))[None]
        resized = F.interpolate(grid, size=(self.side, self.side), mode="bicubic", align_corners=False)
        return torch.cat([classes, resized[0].flatten(1).T]).reshape(*table.shape[:-2], -1, table.shape[-1])

    @cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        tensors = self.source.under(self.family.anchor)
        return {renamed(key, self.family.names): tensor for key, tensor in tensors.items()}

"""From an encoder's features to rows of the LLM's input.

Without merging it is Llava's projector, and with it AyaVision's, name for name, so that both export to stock classes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from motley.models.blueprint import Blueprint, Fill, Network, Shape, Stored, from_file, normal
from motley.models.encoders.protocol import EncoderBlueprint, Patches
from motley.models.linear import Linear
from motley.models.source import Source
from motley.models.vlms import stock
from motley.recipe import Projector as Settings


@dataclass
class ProjectorBlueprint(Blueprint):
    inputs: int  # the encoder's width
    inner: int
    outputs: int
    merge: int
    gated: bool  # a norm and SwiGLU, not an activation alone
    activation: str = "gelu"
    bias: bool = True
    eps: float = 1e-6
    source: Source | None = None
    axes: int = 2  # along which neighbours are merged: 1 for audio

    def rows(self, patches: Patches) -> int:
        """How many of the LLM's tokens an item takes."""
        return -(-math.prod(patches) // self.merge**self.axes)

    def build(self) -> "Projector":
        return Projector(self)

    def pretrained(self, name: str, shape: Shape) -> Fill | None:
        if self.source is None:
            return None
        marker = stock.PROJECTOR
        tensors = {key.partition(marker)[2]: tensor for key, tensor in self.source.tensors.items() if marker in key}
        return from_file(self.source, tensors, Stored(name), shape)

    def fresh(self, name: str, shape: Shape, seed: int) -> Fill:
        if len(shape) == 2:
            return normal(shape, 1 / math.sqrt(3 * shape[1]), seed)
        return super().fresh(name, shape, seed)


def new_projector(settings: Settings, encoder: EncoderBlueprint, llm_width: int) -> ProjectorBlueprint:
    merge, axes = settings.merge or 1, 1 if encoder.modality == "audio" else 2
    return ProjectorBlueprint(encoder.width, settings.width or llm_width, llm_width, merge, merge > 1, axes=axes)


def stored_projector(encoder: EncoderBlueprint) -> ProjectorBlueprint | None:
    """The projector in the encoder's own files, if they are those of a stock vision-language model."""
    source, config = encoder.source, encoder.source.config
    if config.model_type not in stock.STOCK_TYPES:
        return None
    layers, outputs = config.vision_feature_layer, config.text_config.hidden_size
    inputs = config.vision_config.hidden_size * (1 if isinstance(layers, int) else len(layers))
    if config.model_type == stock.LLAVA:
        activation, bias = config.projector_hidden_act, config.multimodal_projector_bias
        return ProjectorBlueprint(inputs, outputs, outputs, 1, False, activation, bias, source=source)
    inner, eps = getattr(config, "alignment_intermediate_size", outputs) // 2, config.adapter_layer_norm_eps
    return ProjectorBlueprint(inputs, inner, outputs, config.downsample_factor, True, eps=eps, source=source)


class Projector(Network):
    def __init__(self, shape: ProjectorBlueprint) -> None:
        super().__init__()
        self.factor, self.gated, self.axes = shape.merge, shape.gated, shape.axes
        merged = shape.inputs * shape.merge**shape.axes
        self.layernorm = nn.LayerNorm(merged, shape.eps, device="meta") if shape.gated else nn.Identity()
        self.linear_1 = Linear.sized(merged, shape.inner * (2 if shape.gated else 1), shape.bias)
        self.activation = ACT2FN[shape.activation]
        self.linear_2 = Linear.sized(shape.inner, shape.outputs, shape.bias)

    def merge(self, features: Tensor, grids: Sequence[Patches]) -> Tensor:
        """Pixel shuffle, where each square of neighbours becomes one row; or frame stacking, filled up with zeros."""
        if (n := self.factor) == 1:
            return features
        if self.axes == 1:
            clips = features.split([frames for _, frames in grids])
            return torch.cat([F.pad(clip, (0, 0, 0, -len(clip) % n)) for clip in clips]).view(-1, n * features.shape[1])
        runs = [(len(list(run)), rows, columns) for (rows, columns), run in groupby(grids)]
        pieces = features.split([math.prod(run) for run in runs])
        squares = (
            piece.reshape(items * rows // n, n, columns // n, -1).transpose(1, 2)
            for piece, (items, rows, columns) in zip(pieces, runs, strict=True)
        )
        return torch.cat([square.reshape(-1, n * n * features.shape[1]) for square in squares])

    def forward(self, merged: Tensor) -> Tensor:
        hidden = self.linear_1(self.layernorm(merged))
        if not self.gated:
            return self.linear_2(self.activation(hidden))
        value, gate = hidden.chunk(2, dim=-1)
        return self.linear_2(F.silu(gate) * value)

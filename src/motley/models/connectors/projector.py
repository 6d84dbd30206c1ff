"""The connector that Motley gives an encoder and an LLM of the user's choice.

Without merging it is Llava's projector, and with it AyaVision's, name for name, so that both export to stock classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from motley import recipe
from motley.models.blueprint import Fill, Shape, Stored, from_file
from motley.models.connectors.connector import Connector, ConnectorBlueprint, pixel_shuffle
from motley.models.encoders.protocol import EncoderBlueprint, Patches
from motley.models.linear import Linear
from motley.models.source import Source

STORED_PREFIX = "multi_modal_projector."  # of its keys in a vision-language model's files


@dataclass
class ProjectorBlueprint(ConnectorBlueprint):
    inputs: int  # the encoder's width
    inner: int
    outputs: int
    merge: int  # so many neighbours along each axis become one row
    gated: bool  # a norm and SwiGLU, not an activation alone
    activation: str = "gelu"
    bias: bool = True
    eps: float = 1e-6
    source: Source | None = None  # of its weights, unless they start anew
    axes: int = 2  # along which neighbours are merged: 1 for audio

    def build(self) -> "MlpProjector":
        return MlpProjector(self)

    def pretrained(self, name: str, shape: Shape) -> Fill | None:
        if self.source is None:
            return None
        stored = self.source.tensors.items()
        tensors = {key.partition(STORED_PREFIX)[2]: tensor for key, tensor in stored if STORED_PREFIX in key}
        return from_file(self.source, tensors, Stored(name), shape)


def new_projector(settings: recipe.Projector, encoder: EncoderBlueprint, llm_width: int) -> ProjectorBlueprint:
    merge = settings.merge or 1
    return ProjectorBlueprint(
        inputs=encoder.width,
        inner=settings.width or llm_width,
        outputs=llm_width,
        merge=merge,
        gated=merge > 1,
        axes=1 if encoder.modality == "audio" else 2,
    )


class MlpProjector(Connector):
    def __init__(self, shape: ProjectorBlueprint) -> None:
        super().__init__()
        self.factor = shape.merge
        self.gated = shape.gated
        self.axes = shape.axes
        merged_width = shape.inputs * shape.merge**shape.axes
        self.layernorm = nn.LayerNorm(merged_width, shape.eps, device="meta") if shape.gated else nn.Identity()
        self.linear_1 = Linear.sized(merged_width, 2 * shape.inner if shape.gated else shape.inner, shape.bias)
        self.activation = ACT2FN[shape.activation]
        self.linear_2 = Linear.sized(shape.inner, shape.outputs, shape.bias)

    def merge(self, features: Tensor, grids: Sequence[Patches]) -> Tensor:
        if self.factor == 1:
            return features
        if self.axes == 1:
            return stack_frames(features, [frames for _, frames in grids], self.factor)
        return pixel_shuffle(features, grids, self.factor)

    def forward(self, merged: Tensor) -> Tensor:
        hidden = self.linear_1(self.layernorm(merged))
        if not self.gated:
            return self.linear_2(self.activation(hidden))
        value, gate = hidden.chunk(2, dim=-1)
        return self.linear_2(F.silu(gate) * value)


def stack_frames(features: Tensor, lengths: list[int], factor: int) -> Tensor:
    """Each run of `factor` frames becomes one row. A clip's last run is filled up with zeros."""
    padded = [F.pad(clip, (0, 0, 0, -len(clip) % factor)) for clip in features.split(lengths)]
    return torch.cat(padded).view(-1, factor * features.shape[1])

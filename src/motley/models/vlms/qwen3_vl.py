"""Qwen3-VL, dense and with experts. Three of its tower's layers give further features, to the LLM's first three."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from motley.kernels.documents import Documents
from motley.models.blocks import AttentionShape, BlockShape, MlpShape, MoeShape, RouterShape
from motley.models.connectors.connector import Connector
from motley.models.encoders.compiler_friendly import LayerNorm
from motley.models.encoders.packed_vit import VitShape
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.families import qwen3_moe
from motley.models.families.family import Family, heads
from motley.models.linear import Linear, meta_parameter
from motley.models.source import Source
from motley.models.vlms import qwen_vision
from motley.models.vlms.family import VlmFamily
from motley.models.vlms.published import Frames, PublishedConnector
from motley.models.vlms.qwen_vision import VISION_END, VISION_START, QwenEncoder, QwenTower
from motley.recipe import Encoder
from motley.schedule.media_layout import MediaLayout, MediaSize, Patches, Piece

EPS = 1e-6  # of all norms in the tower


def layers(config: PreTrainedConfig) -> Iterator[tuple[BlockShape, ...]]:
    bias = config.attention_bias
    attention = AttentionShape(*heads(config), qkv_bias=bias, out_bias=bias, qk_norm=True)
    mlp = MlpShape(config.intermediate_size, config.hidden_act)
    for number in range(config.num_hidden_layers):
        if not qwen3_moe.has_experts(config, number):
            yield attention, mlp
            continue
        router = RouterShape(config.num_experts, config.num_experts_per_tok, "softmax", normalise=True)
        yield attention, MoeShape(router, replace(mlp, inner=config.moe_intermediate_size))


def interleaved_axes(config: PreTrainedConfig, frequencies: int, usual: Sequence[int] = (24, 20, 20)) -> list[int]:
    """Time, row and column take turns, for as long as row and column have frequencies left."""
    counts = config.rope_parameters.get("mrope_section", usual)
    return [number % 3 if number < 3 * counts[number % 3] else 0 for number in range(frequencies)]


class Qwen3Tower(QwenTower):
    """Its features are the last layer's result, and beside that those of the DeepStack layers."""

    def __init__(self, blueprint: "Qwen3Encoder") -> None:
        super().__init__(blueprint, patch_bias=True)
        self.positions = meta_parameter(blueprint.config.num_position_embeddings, blueprint.shape.width)
        self.deep_layers = blueprint.deep_layers

    def forward(self, pixels: Tensor, frame_rows: Tensor, places: Tensor, sizes: Tensor, lengths: list[int]) -> Tensor:
        hidden = self.embed(pixels, frame_rows)
        hidden = hidden + self._interpolated_positions(places, sizes).to(hidden.dtype)
        documents = Documents.of(lengths, hidden.device)
        angles = self.angles(places)
        deep_features = []
        for number, layer in enumerate(self.layers):
            hidden = layer(hidden, documents, angles)
            if number in self.deep_layers:
                deep_features.append(hidden)
        return torch.cat([hidden, *deep_features], dim=1)

    def _interpolated_positions(self, places: Tensor, sizes: Tensor) -> Tensor:
        """The square table, stretched bilinearly over each patch's image. `sizes` are those images' grids."""
        side = math.isqrt(len(self.positions))
        in_table = places.float() * (side - 1) / (sizes - 1).clamp(min=1)  # [patches, 2]
        before = in_table.floor()
        neighbours = torch.stack([before, before + 1], dim=2).long().clamp(max=side - 1)  # [patches, axes, 2]
        weights = torch.stack([1 - (in_table - before), in_table - before], dim=2)
        corners = neighbours[:, 0, :, None] * side + neighbours[:, 1, None, :]
        corner_weights = weights[:, 0, :, None] * weights[:, 1, None, :]
        table = self.positions.float()
        return F.embedding_bag(corners.flatten(1), table, mode="sum", per_sample_weights=corner_weights.flatten(1))


class Qwen3Encoder(QwenEncoder):
    version = 1
    names = (
        *qwen_vision.NAMES,
        (r"^positions$", "pos_embed.weight"),
        (r"\.up\.", ".mlp.linear_fc1."),
        (r"\.down\.", ".mlp.linear_fc2."),
    )

    def __init__(self, source: Source, settings: Encoder, whole: Source | None) -> None:
        super().__init__(source, settings, whole)
        config = self.config
        self.shape = VitShape(config.hidden_size, config.num_heads, config.intermediate_size, config.hidden_act, EPS)
        self.deep_layers = [number for number in self.deepstack_layers() if number < config.depth]
        self.width = config.hidden_size * (1 + len(self.deep_layers))
        if settings.max_tokens:  # the video processor's own bounds are on a whole video
            videos = self.processor.video_processor
            videos.cap_pixels_per_frame = True
            videos.max_video_tokens = settings.max_tokens
            least = min(videos.size["shortest_edge"], self.processor.image_processor.size["shortest_edge"])
            videos.size = type(videos.size)(shortest_edge=least, longest_edge=videos.size["longest_edge"])

    def deepstack_layers(self) -> Sequence[int]:
        return self.config.deepstack_visual_indexes

    def video_layout(self, pieces: list[Piece], frames: Frames, size: MediaSize) -> MediaLayout:
        segments: list[str | Piece] = []
        for piece in pieces:
            seconds = (piece.frames[0] / frames.fps + piece.frames[-1] / frames.fps) / 2
            segments += [f"<{seconds:.1f} seconds>{VISION_START}", piece, VISION_END]
        return MediaLayout(tuple(segments), replaces_markers=True)

    def arrange(self, frame_rows: np.ndarray, places: np.ndarray, grids: list[Patches]) -> dict[str, Any]:
        lengths = [math.prod(grid) for grid in grids]
        sizes = np.repeat(grids, lengths, axis=0)
        return {"frame_rows": frame_rows, "places": places, "sizes": sizes, "lengths": lengths}

    def build(self) -> Qwen3Tower:
        return Qwen3Tower(self)


class Merger(nn.Module):
    def __init__(self, norm_width: int, merged_width: int, outputs: int) -> None:
        super().__init__()
        self.norm = LayerNorm(norm_width, EPS, device="meta")
        self.linear_fc1 = Linear.sized(merged_width, merged_width, bias=True)
        self.linear_fc2 = Linear.sized(merged_width, outputs, bias=True)

    def forward(self, squares: Tensor) -> Tensor:
        """`squares` is [tokens, patches of a token, width]."""
        normed = self.norm(squares.reshape(-1, len(self.norm.weight))).view(-1, self.linear_fc1.weight.shape[1])
        return self.linear_fc2(F.gelu(self.linear_fc1(normed)))


class Qwen3Connector(Connector):
    """A merger for each set of features. The first normalises each patch, and the others a token's patches together."""

    def __init__(self, width: int, outputs: int, merge: int, deep_sets: int) -> None:
        super().__init__()
        self.width = width
        self.square = merge**2
        merged_width = width * self.square
        self.merger = Merger(width, merged_width, outputs)
        self.deepstack_merger_list = nn.ModuleList(
            Merger(merged_width, merged_width, outputs) for _ in range(deep_sets)
        )

    def blocks(self) -> list[nn.Module]:
        return [self.merger, *self.deepstack_merger_list]

    def merge(self, features: Tensor, grids: Sequence[Patches]) -> Tensor:
        return features.unflatten(0, (-1, self.square))

    def forward(self, merged: Tensor) -> Tensor:
        sets = merged.split(self.width, dim=2)
        return torch.cat([merger(squares) for merger, squares in zip(self.blocks(), sets, strict=True)], dim=1)


class Qwen3Vl(VlmFamily):
    text = Family(layers, qwen3_moe.NAMES, rotary_axes=interleaved_axes)

    def encoder(self, source: Source, settings: Encoder, whole: Source | None) -> Qwen3Encoder:
        return Qwen3Encoder(source, settings, whole)

    def connector(self, source: Source, encoder: EncoderBlueprint) -> PublishedConnector:
        assert isinstance(encoder, Qwen3Encoder)
        outputs = encoder.config.out_hidden_size
        deep_sets = len(encoder.deep_layers)
        make = partial(Qwen3Connector, encoder.shape.width, outputs, encoder.merge, deep_sets)
        return PublishedConnector(make, outputs * (1 + deep_sets), encoder.merge, source, [encoder.marker_weight])

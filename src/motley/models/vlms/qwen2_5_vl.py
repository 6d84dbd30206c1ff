"""Qwen2.5-VL. Most of its tower's layers attend within windows, and a video's time is in its rotary positions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedConfig

from motley.kernels.documents import Documents
from motley.models.blocks import RmsNorm
from motley.models.connectors.connector import Connector
from motley.models.encoders.packed_vit import VitShape
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.families import qwen2
from motley.models.families.family import Family
from motley.models.linear import Linear
from motley.models.source import Source
from motley.models.vlms import qwen_vision
from motley.models.vlms.family import VlmFamily
from motley.models.vlms.published import Frames, PublishedConnector
from motley.models.vlms.qwen_vision import QwenEncoder, QwenTower
from motley.recipe import Encoder
from motley.schedule.media_layout import MediaLayout, MediaSize, Patches, Piece

EPS = 1e-6  # of all norms in the tower


def axes_in_blocks(config: PreTrainedConfig, frequencies: int) -> list[int]:
    """The highest frequencies follow time, the next the row, and the lowest the column."""
    counts = config.rope_parameters.get("mrope_section", [16, 24, 24])
    return [axis for axis, count in enumerate(counts) for _ in range(count)]


class WindowedTower(QwenTower):
    def __init__(self, blueprint: "WindowedEncoder") -> None:
        super().__init__(blueprint, patch_bias=False)
        self.full_attention_layers = list(blueprint.config.fullatt_block_indexes)

    def forward(
        self,
        pixels: Tensor,
        frame_rows: Tensor,
        places: Tensor,
        restore: Tensor,
        lengths: list[int],
        window_lengths: list[int],
    ) -> Tensor:
        """The patches come window by window, and `restore` puts them back in their order."""
        hidden = self.embed(pixels, frame_rows)
        images = Documents.of(lengths, hidden.device)
        windows = Documents.of(window_lengths, hidden.device)
        angles = self.angles(places)
        for number, layer in enumerate(self.layers):
            hidden = layer(hidden, images if number in self.full_attention_layers else windows, angles)
        return hidden.index_select(0, restore)


class WindowedEncoder(QwenEncoder):
    version = 1
    names = (*qwen_vision.NAMES, (r"\.(gate|up|down)\.", r".mlp.\1_proj."))

    def __init__(self, source: Source, settings: Encoder, whole: Source | None) -> None:
        super().__init__(source, settings, whole)
        config = self.config
        self.width = config.hidden_size
        self.shape = VitShape(
            self.width, config.num_heads, config.intermediate_size, config.hidden_act, EPS, rms_norm=True, gated=True
        )
        self.bound_pixels(self.processor.video_processor, settings)

    def video_layout(self, pieces: list[Piece], frames: Frames, size: MediaSize) -> MediaLayout:
        sampled_fps = len(frames.numbers) / size.frame_count * frames.fps
        seconds_a_piece = np.float32(self.config.temporal_patch_size / sampled_fps)  # transformers rounds it so
        interval = np.float32(self.config.tokens_per_second) * seconds_a_piece
        timed = (piece._replace(time=int(np.float32(number) * interval)) for number, piece in enumerate(pieces))
        return MediaLayout(tuple(timed))

    def arrange(self, frame_rows: np.ndarray, places: np.ndarray, grids: list[Patches]) -> dict[str, Any]:
        lengths = [math.prod(grid) for grid in grids]
        window_side = self.config.window_size // self.token_size * self.merge  # in patches
        window_row, window_column = (places // window_side).T
        piece = np.repeat(np.arange(len(grids)), lengths)
        window = (piece * (window_row.max() + 1) + window_row) * (window_column.max() + 1) + window_column
        order = np.argsort(window, kind="stable")
        return {
            "frame_rows": frame_rows[order],
            "places": places[order],
            "restore": np.argsort(order),
            "lengths": lengths,
            "window_lengths": np.unique(window, return_counts=True)[1].tolist(),
        }

    def build(self) -> WindowedTower:
        return WindowedTower(self)


class Qwen25Connector(Connector):
    def __init__(self, width: int, outputs: int, merge: int) -> None:
        super().__init__()
        self.square = merge**2
        merged_width = width * self.square
        mlp = nn.Sequential(
            Linear.sized(merged_width, merged_width, bias=True),
            nn.GELU(),
            Linear.sized(merged_width, outputs, bias=True),
        )
        self.merger = nn.ModuleDict({"ln_q": RmsNorm(width, EPS), "mlp": mlp})

    def merge(self, features: Tensor, grids: Sequence[Patches]) -> Tensor:
        return features.unflatten(0, (-1, self.square))

    def forward(self, merged: Tensor) -> Tensor:
        return self.merger["mlp"](self.merger["ln_q"](merged).flatten(1))


class Qwen25Vl(VlmFamily):
    text = Family(qwen2.layers, rotary_axes=axes_in_blocks)

    def encoder(self, source: Source, settings: Encoder, whole: Source | None) -> WindowedEncoder:
        return WindowedEncoder(source, settings, whole)

    def connector(self, source: Source, encoder: EncoderBlueprint) -> PublishedConnector:
        assert isinstance(encoder, WindowedEncoder)
        outputs = encoder.config.out_hidden_size
        make = partial(Qwen25Connector, encoder.width, outputs, encoder.merge)
        return PublishedConnector(make, outputs, encoder.merge, source, [encoder.marker_weight])

"""SmolVLM and Idefics3: SigLIP on square tiles, pixel shuffle, one linear layer, and Llama."""

import copy
import math
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from num2words import num2words
from PIL.Image import Image
from torch import Tensor, nn
from transformers import PreTrainedConfig

from motley.errors import MotleyError
from motley.kernels.documents import Documents
from motley.models.connectors.connector import Connector, pixel_shuffle
from motley.models.encoders.packed_vit import VitLayer, VitShape
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.linear import Linear, meta_parameter
from motley.models.source import Source
from motley.models.vlms.family import VlmFamily
from motley.models.vlms.published import (
    Frames,
    PublishedConnector,
    PublishedEncoder,
    PublishedTower,
    as_tensor,
    refuse_settings,
)
from motley.recipe import Encoder
from motley.schedule.media_layout import IMAGE, VIDEO, MediaLayout, MediaSize, MediaTokens, Patches, Piece

AROUND_IMAGE = "<fake_token_around_image>"
WHOLE_IMAGE = "<global-img>"
AS_BYTES = {"do_rescale": False, "do_normalize": False, "do_pad": False}


class SmolTower(PublishedTower):
    position_ids: Tensor

    def __init__(self, config: PreTrainedConfig, shape: VitShape, processor: Any, side: int) -> None:
        """A tile has `side × side` patches."""
        super().__init__(processor)
        self.patch_size = config.patch_size
        self.patch_weight = meta_parameter(shape.width, 3, config.patch_size, config.patch_size)
        self.patch_bias = meta_parameter(shape.width)
        self.positions = meta_parameter((config.image_size // config.patch_size) ** 2, shape.width)
        self.layers = nn.ModuleList(VitLayer(shape) for _ in range(config.num_hidden_layers))
        self.norm = shape.norm()
        self.register_buffer("position_ids", _position_ids(config, side), persistent=False)

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def forward(self, pixels: Tensor) -> Tensor:
        """`pixels` is [tiles, 3, size, size] in bytes."""
        size = self.patch_size
        normalised = self.normalised(pixels, self.patch_weight.dtype)
        patches = normalised.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)
        embedded = F.linear(patches.flatten(3).flatten(1, 2), self.patch_weight.flatten(1), self.patch_bias)
        hidden = (embedded + self.positions[self.position_ids]).flatten(0, 1)
        documents = Documents.of([len(self.position_ids)] * len(pixels), hidden.device)
        for layer in self.layers:
            hidden = layer(hidden, documents, None)
        return self.norm(hidden)


@torch.no_grad()
def _position_ids(config: PreTrainedConfig, side: int) -> Tensor:
    """The row of the position table for each patch of a tile.

    transformers finds them in floating point, with its own rounding. So its embeddings are asked, at a width of one.
    """
    from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionEmbeddings  # slow to import

    narrow = copy.deepcopy(config)
    narrow.hidden_size = 1
    with torch.random.fork_rng(devices=[]):
        embeddings = Idefics3VisionEmbeddings(narrow)
    embeddings.patch_embedding.bias.zero_()
    embeddings.position_embedding.weight[:, 0] = torch.arange(embeddings.num_positions)
    black = torch.zeros(1, 3, side * config.patch_size, side * config.patch_size)
    return embeddings(black, torch.ones(1, side, side, dtype=torch.bool)).flatten().long()


class SmolEncoder(PublishedEncoder):
    version = 1
    marker_weight = "embeddings.patch_embedding.weight"
    names = (
        (r"^patch_(weight|bias)$", r"embeddings.patch_embedding.\1"),
        (r"^positions$", "embeddings.position_embedding.weight"),
        (r"^norm\.", "post_layernorm."),
        (r"^layers\.", "encoder.layers."),
        (r"\.norm([12])\.", r".layer_norm\1."),
        (r"\.(q|k|v|out)\.", r".self_attn.\1_proj."),
        (r"\.up\.", ".mlp.fc1."),
        (r"\.down\.", ".mlp.fc2."),
    )

    def __init__(self, source: Source, settings: Encoder, whole: Source | None) -> None:
        super().__init__(source, settings, whole)
        refuse_settings(source, settings, "min_tokens")
        config = self.config
        self.width = config.hidden_size
        self.shape = VitShape(
            self.width, config.num_attention_heads, config.intermediate_size, config.hidden_act, config.layer_norm_eps
        )
        self.tile_size = self.processor.image_processor.max_image_size["longest_edge"]
        self.side = self.tile_size // config.patch_size
        tile_tokens = (self.side // source.config.scale_factor) ** 2
        if tile_tokens != self.processor.image_seq_len:
            raise source.error(f"makes {tile_tokens} tokens of a tile, but its processor has another image_seq_len")
        if settings.max_tokens:
            self._bound_tiles(settings.max_tokens, tile_tokens)
        self.media_tokens = {IMAGE: MediaTokens(self.processor.image_token)}
        if hasattr(self.processor, "video_processor"):
            self.media_tokens |= {VIDEO: MediaTokens(self.processor.video_token, feature=self.processor.image_token)}
            self._bound_frames(settings)
        else:
            refuse_settings(source, settings, "fps", "max_frames")

    def _bound_tiles(self, max_tokens: int, tile_tokens: int) -> None:
        """An image is scaled to a longest edge, and then takes at most a square of tiles and the whole in one more."""
        if max_tokens < tile_tokens:
            raise MotleyError(
                f"{self.source.key}.max_tokens: a tile takes {tile_tokens} tokens, so it must be at least that"
            )
        images = self.processor.image_processor
        tiles_a_side = max(math.isqrt(max_tokens // tile_tokens - 1), 1)
        longest_edge = min(images.size["longest_edge"], tiles_a_side * self.tile_size)
        images.size = type(images.size)(longest_edge=longest_edge)

    def _bound_frames(self, settings: Encoder) -> None:
        videos = self.processor.video_processor
        if settings.fps or settings.max_frames or videos.fps or videos.num_frames:
            videos.fps = settings.fps or videos.fps or 1
            videos.num_frames = settings.max_frames or videos.num_frames or 64
            videos.do_sample_frames = True  # as its `apply_chat_template` has it
            if sampling := getattr(videos, "video_sampling", None):  # this wins when the processor is loaded
                sampling.update(fps=videos.fps, max_frames=videos.num_frames)

    def kinds(self) -> tuple[str, ...]:
        return tuple(self.media_tokens)

    def patches(self, width: int, height: int) -> Patches:
        return self.side, self.side

    def layout(self, size: MediaSize) -> MediaLayout:
        if size.kind == VIDEO:
            return self._video_layout(size)
        tile = Piece((self.side, self.side))
        rows, columns = self._tile_grid(size.width, size.height)
        segments: list[str | Piece] = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                segments += [f"{AROUND_IMAGE}<row_{row}_col_{column}>", tile]
            segments.append("\n" if row < rows else "\n\n")
        return MediaLayout((*segments, AROUND_IMAGE + WHOLE_IMAGE, tile, AROUND_IMAGE))

    def _tile_grid(self, width: int, height: int) -> tuple[int, int]:
        """Rows and columns of tiles beside the whole image; none if that is a single tile."""
        from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size

        images = self.processor.image_processor
        if not images.do_image_splitting:
            return 0, 0
        if images.do_resize:
            shaped = np.broadcast_to(0, (3, height, width))
            height, width = get_resize_output_image_size(shaped, images.size["longest_edge"])
        aspect = width / height
        tiles_along = math.ceil(max(width, height) / self.tile_size)
        longer = tiles_along * self.tile_size
        shorter = int(longer / aspect) if width >= height else int(longer * aspect)
        tiles_across = math.ceil(shorter / self.tile_size)
        if tiles_across == 0:
            raise ValueError("it is too long and thin")
        if tiles_along == 1:
            return 0, 0
        return (tiles_across, tiles_along) if width >= height else (tiles_along, tiles_across)

    def _video_layout(self, size: MediaSize) -> MediaLayout:
        from transformers.models.smolvlm import processing_smolvlm as wording

        videos = self.processor.video_processor
        frames = Frames.of(size, videos, videos.num_frames)
        duration = timedelta(seconds=int(size.frame_count / frames.fps))
        count = num2words(len(frames.numbers))
        segments: list[str | Piece] = [wording.DEFAULT_VIDEO_INTRO.format(frame_count=count, video_duration=duration)]
        for number in frames.numbers:
            minutes, seconds = divmod(int(number / frames.fps), 60)
            timestamp = wording.FRAME_TIMESTAMP_MESSAGE.format(timestamp=f"{minutes:02}:{seconds:02}")
            segments += [timestamp + AROUND_IMAGE + WHOLE_IMAGE, Piece((self.side, self.side), (number,)), AROUND_IMAGE]
        return MediaLayout((*segments, wording.DEFAULT_MEDIA_OUTTRO))

    def cut(self, medium: Image) -> Sequence[Tensor]:
        (tiles,) = self.processor.image_processor([[medium]], **AS_BYTES)["pixel_values"]
        return tiles

    def join_frames(self, frames: Sequence[Image], patches: Patches) -> Tensor:
        video = torch.stack([as_tensor(frame) for frame in frames])
        options = {"do_sample_frames": False, "input_data_format": "channels_first", **AS_BYTES}
        ((tile,),) = self.processor.video_processor([video], **options)["pixel_values"]
        return tile

    def small_size(self) -> tuple[int, int]:
        return 256, 16  # of few tiles

    def prepare(self, tiles: Sequence[Tensor]) -> dict[str, np.ndarray]:
        return {"pixels": np.stack([np.asarray(tile) for tile in tiles])}

    def build(self) -> SmolTower:
        return SmolTower(self.config, self.shape, self.processor, self.side)


class SmolConnector(Connector):
    def __init__(self, inputs: int, outputs: int, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.modality_projection = nn.ModuleDict({"proj": Linear.sized(inputs * factor**2, outputs, bias=False)})

    def merge(self, features: Tensor, grids: Sequence[Patches]) -> Tensor:
        return pixel_shuffle(features, grids, self.factor)

    def forward(self, merged: Tensor) -> Tensor:
        return self.modality_projection["proj"](merged)


class SmolVlm(VlmFamily):
    def encoder(self, source: Source, settings: Encoder, whole: Source | None) -> SmolEncoder:
        return SmolEncoder(source, settings, whole)

    def connector(self, source: Source, encoder: EncoderBlueprint) -> PublishedConnector:
        outputs = source.config.text_config.hidden_size
        factor = source.config.scale_factor
        make = partial(SmolConnector, encoder.width, outputs, factor)
        return PublishedConnector(make, outputs, factor, source, ["modality_projection.proj.weight"])

"""What the Qwen-VL families share: images at their own size, video as pairs of frames, and 2D rotary positions.

Patches stand in squares of `merge × merge`, square after square, so that merging them is only a reshape.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor, nn

from motley.models.blueprint import Shape, Stored, renamed
from motley.models.encoders.packed_vit import VitLayer
from motley.models.linear import meta_parameter
from motley.models.rotary import Angles, angles_of
from motley.models.source import Source
from motley.models.vlms.published import Frames, PublishedEncoder, PublishedTower, as_tensor, resized
from motley.recipe import Encoder
from motley.schedule.media_layout import IMAGE, VIDEO, MediaLayout, MediaSize, MediaTokens, Patches, Piece

VISION_START = "<|vision_start|>"
VISION_END = "<|vision_end|>"
ROPE_THETA = 10_000.0  # of the tower, where its config does not say
QKV = ("q", "k", "v")
NAMES = (
    (r"^patch_(weight|bias)$", r"patch_embed.proj.\1"),
    (r"^layers\.", "blocks."),
    (r"\.[qkv]\.", ".attn.qkv."),
    (r"\.out\.", ".attn.proj."),
)


class QwenTower(PublishedTower):
    frequencies: Tensor

    def __init__(self, blueprint: "QwenEncoder", patch_bias: bool) -> None:
        super().__init__(blueprint.processor)
        config, shape = blueprint.config, blueprint.shape
        size = config.patch_size
        self.patch_weight = meta_parameter(shape.width, 3, config.temporal_patch_size, size, size)
        self.patch_bias = meta_parameter(shape.width) if patch_bias else None
        self.layers = nn.ModuleList(VitLayer(shape) for _ in range(config.depth))
        theta = (getattr(config, "rope_parameters", None) or {}).get("rope_theta", ROPE_THETA)
        by_axis = shape.head_dim // 2
        exponents = torch.arange(0, by_axis, 2, dtype=torch.float32) / by_axis
        self.register_buffer("frequencies", 1.0 / theta**exponents, persistent=False)

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def embed(self, pixels: Tensor, frame_rows: Tensor) -> Tensor:
        """The published model's Conv3d as the linear layer that it equals, which is several times as fast."""
        patches = self.normalised(pixels[frame_rows], self.patch_weight.dtype)  # [patches, frames, 3, size, size]
        weight = self.patch_weight.transpose(1, 2).flatten(1)
        return F.linear(patches.flatten(1), weight, self.patch_bias)

    def angles(self, places: Tensor) -> Angles:
        """`places` is [patches, 2]: rows and columns."""
        return angles_of((places[:, :, None].float() * self.frequencies).flatten(1))


class QwenEncoder(PublishedEncoder):
    marker_weight = "patch_embed.proj.weight"

    def __init__(self, source: Source, settings: Encoder, whole: Source | None) -> None:
        super().__init__(source, settings, whole)
        self.merge = self.config.spatial_merge_size
        self.token_size = self.config.patch_size * self.merge  # the side of a token's square, in pixels
        self.media_tokens = {
            IMAGE: MediaTokens(self.processor.image_token, VISION_START, VISION_END),
            VIDEO: MediaTokens(self.processor.video_token, VISION_START, VISION_END),
        }
        self.bound_pixels(self.processor.image_processor, settings)
        videos = self.processor.video_processor
        if settings.fps or settings.max_frames:
            videos.do_sample_frames = True
            videos.num_frames = None
            videos.fps = settings.fps or videos.fps or 2
            videos.max_frames = max(settings.max_frames or videos.max_frames, self.config.temporal_patch_size)
            videos.min_frames = min(videos.min_frames, videos.max_frames)

    def bound_pixels(self, processor: Any, settings: Encoder) -> None:
        """Sets the recipe's bounds on tokens as a processor's bounds on pixels."""
        if not settings.min_tokens and not settings.max_tokens:
            return
        token_pixels = self.token_size**2
        most = processor.size["longest_edge"] if settings.max_tokens is None else settings.max_tokens * token_pixels
        # The processor rounds a small image's sides up, so the least must stay well below the most.
        least = min(processor.size["shortest_edge"], max(most // 4, token_pixels))
        if settings.min_tokens:
            least = settings.min_tokens * token_pixels
        processor.size = type(processor.size)(shortest_edge=least, longest_edge=max(most, least))

    def kinds(self) -> tuple[str, ...]:
        return IMAGE, VIDEO

    def patches(self, width: int, height: int) -> Patches:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        bounds = self.processor.image_processor.size
        height, width = smart_resize(height, width, self.token_size, bounds["shortest_edge"], bounds["longest_edge"])
        return height // self.config.patch_size, width // self.config.patch_size

    def layout(self, size: MediaSize) -> MediaLayout:
        if size.kind == IMAGE:
            return MediaLayout((Piece(self.patches(size.width, size.height)),))
        videos = self.processor.video_processor
        frames = Frames.of(size, videos, videos.max_frames)
        group = self.config.temporal_patch_size
        numbers = frames.numbers + frames.numbers[-1:] * (-len(frames.numbers) % group)
        patches = _frame_patches(videos, max(len(frames.numbers), group), size.height, size.width)
        pieces = [Piece(patches, tuple(numbers[start : start + group])) for start in range(0, len(numbers), group)]
        return self.video_layout(pieces, frames, size)

    @abstractmethod
    def video_layout(self, pieces: list[Piece], frames: Frames, size: MediaSize) -> MediaLayout:
        """How the model is told each piece's time."""

    def cut(self, medium: Image) -> list[Tensor]:
        return [self._as_patches(self.processor.image_processor, medium, self.patches(*medium.size))[None]]

    def join_frames(self, frames: Sequence[Image], patches: Patches) -> Tensor:
        return torch.stack([self._as_patches(self.processor.video_processor, frame, patches) for frame in frames])

    def _as_patches(self, processor: Any, image: Image, patches: Patches) -> Tensor:
        """[square rows, square columns, merge, merge, 3, size, size] in bytes."""
        size, merge = self.config.patch_size, self.merge
        rows, columns = patches
        pixels = resized(processor, as_tensor(image), rows * size, columns * size)
        return pixels.reshape(3, rows // merge, merge, size, columns // merge, merge, size).permute(1, 4, 2, 5, 0, 3, 6)

    def prepare(self, pieces: Sequence[Tensor]) -> dict[str, Any]:
        """An image stands for a group of equal frames, but its pixels travel once."""
        group = self.config.temporal_patch_size
        pixels, frame_rows, grids = [], [], []
        done = 0
        for piece in pieces:
            frames, square_rows, square_columns = piece.shape[:3]
            grids.append((square_rows * self.merge, square_columns * self.merge))
            pixels.append(piece.flatten(0, 4).numpy())
            by_frame = done + np.arange(len(pixels[-1])).reshape(frames, -1).T
            frame_rows.append(np.broadcast_to(by_frame, (len(by_frame), group)))
            done += len(pixels[-1])
        places = np.concatenate([self._places(grid) for grid in grids])
        return {"pixels": np.concatenate(pixels), **self.arrange(np.concatenate(frame_rows), places, grids)}

    @abstractmethod
    def arrange(self, frame_rows: np.ndarray, places: np.ndarray, grids: list[Patches]) -> dict[str, Any]:
        """The tower's other inputs. For each patch, `frame_rows` are its rows of pixels, and `places` its place."""

    def _places(self, grid: Patches) -> np.ndarray:
        """[patches, 2]: each patch's row and column."""
        rows, columns = grid
        squares = np.indices(grid).reshape(2, rows // self.merge, self.merge, columns // self.merge, self.merge)
        return squares.transpose(1, 3, 2, 4, 0).reshape(-1, 2)

    def stored(self, name: str, shape: Shape) -> Stored:
        key = renamed(name, self.names)
        for number, projection in enumerate(QKV):
            if f".{projection}." in name:
                return Stored(key, row=number * shape[0], partial=True)
        return Stored(key)


@lru_cache(maxsize=4096)
def _frame_patches(processor: Any, frames: int, height: int, width: int) -> Patches:
    """The grid that a video processor gives such a video. It runs on a tensor without values."""
    video = torch.empty((frames, 3, height, width), dtype=torch.uint8, device="meta")
    options = {"do_sample_frames": False, "do_rescale": False, "do_normalize": False}
    ((_, rows, columns),) = processor([video], input_data_format="channels_first", **options)["video_grid_thw"].tolist()
    return rows, columns

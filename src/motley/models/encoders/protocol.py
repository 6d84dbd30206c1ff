"""What Motley needs of an encoder."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from motley.errors import MotleyError, divisors, either
from motley.kernels.documents import to_device
from motley.models.blueprint import Blueprint
from motley.models.encoders.frames import FrameSampling
from motley.models.source import Source
from motley.schedule.media_layout import IMAGE, VIDEO, MediaLayout, MediaSize, MediaTokens, Piece
from motley.schedule.media_layout import Patches as Patches


class TensorParallelPlan(NamedTuple):
    """How `tp` splits an encoder's layers. The patterns are searched for in a dot and a linear layer's stable name."""

    heads: int
    column_parallel: str
    row_parallel: str


class EncoderBlueprint(Blueprint):
    """Describes an encoder of items, which are images, frames or audio clips, or pieces of those.

    `build` gives a network that takes the results of `prepare` by name, and returns `[features, width]`: each item's
    grid of features row by row, one item after the other. No item may affect another's features.
    """

    source: Source
    width: int  # of a feature
    modality = "image"
    rate = 16_000  # the sampling rate of the clips that an audio encoder is given

    frame_sampling = FrameSampling()  # the recipe's bounds on a video's frames

    # Only the tower of a published VLM has these.
    media_tokens: Mapping[str, MediaTokens] = MappingProxyType({})  # by kind of media
    processor: Any = None  # transformers' processor of the whole model, with the recipe's bounds
    is_inline = False  # it runs within the LLM's forward pass, so it has no actions of its own in a step
    lays_out_jointly = False  # a medium's layout depends on the sample's other media: see `joint_layouts`

    # For an encoder whose attention spans a whole item: the item's size, in the LLM's tokens, at which attention costs
    # as much as the rest of the encoder. Items are balanced over ranks by it.
    attention_parity: int | None = None

    # A built-in blueprint's author raises this whenever a change to its code, or to code that it shares with others,
    # changes its features. Features that were cached before are then made again.
    version: ClassVar[int | None] = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "version" not in vars(cls):
            cls.version = None  # a version speaks for one class's code, so it is not inherited

    def code_version(self) -> str | None:
        """Names the code that makes a built-in encoder's features, such as "siglip/1".

        It is None for a user's own encoder, whose source the feature cache hashes instead.
        """
        return None

    @abstractmethod
    def patches(self, width: int, height: int, /) -> Patches:
        """The grid of features for an image of this size.

        An audio encoder is given a clip's number of samples and its sampling rate instead, and returns one row.
        """

    @abstractmethod
    def prepare(self, items: Sequence[Any], /) -> Mapping[str, Any]:
        """Makes one batch from upright RGB images, or from mono clips as arrays. It runs in the data workers.

        Each item is decoded when it is taken from `items`, so go through them once, and reduce each before the next.
        Arrays reach the network as tensors on its device, and lists as they are.
        """

    def kinds(self) -> tuple[str, ...]:
        """Of the media that it takes. An image encoder takes a video's frames as images."""
        return (IMAGE, VIDEO) if self.modality == IMAGE else (self.modality,)

    def layout(self, size: MediaSize) -> MediaLayout:
        """The pieces that a medium is encoded in, and the text between them. A ValueError refuses the medium."""
        patches = self.patches(size.width, size.height)
        if size.kind != VIDEO:
            return MediaLayout((Piece(patches),))
        return MediaLayout(tuple(Piece(patches, (frame,)) for frame in self.frame_sampling.evenly(size)))

    def joint_layouts(self, sizes: tuple[MediaSize, ...]) -> list[MediaLayout]:
        """Of all of one sample's media, in their order."""
        return [self.layout(size) for size in sizes]

    def cut(self, medium: Any) -> Sequence[Any]:
        """A decoded image or clip as the pieces of its layout, each as `prepare` takes it."""
        return [medium]

    def reduce_frame(self, frame: Any, frames: int) -> Any:
        """What is kept of a frame until all of its piece's `frames` have been decoded."""
        return frame

    def join_frames(self, frames: Sequence[Any], patches: Patches) -> Any:
        """One piece of a video from its frames, as `prepare` takes it."""
        (frame,) = frames
        return frame

    def tensor_parallel_plan(self) -> TensorParallelPlan | None:
        return None

    def sequences(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For the planner: how many sequences the layers run for items with so many features, and of what length."""
        return np.ones_like(features), features

    def small_size(self) -> tuple[int, int]:
        """The size, as `patches` takes it, of the blank item that a replica runs when it has no real one."""
        return (self.rate // 10, self.rate) if self.modality == "audio" else (32, 32)

    def fit(self, merge: int) -> None:
        """Adapts the encoder to a projector that merges so many neighbours along each axis. It is called once."""
        rows, columns = self.patches(1, 1)
        if self.modality == "image" and (rows % merge or columns % merge):
            key = self.source.key
            raise MotleyError(
                f"{key}.projector.merge: {merge} does not divide the encoder's {rows} × {columns} patches; "
                f"use {either(divisors(rows))}, or change {key}.image_size"
            )


def on_device(prepared: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """The results of `prepare`, with their arrays as tensors on the device."""
    moved = dict(prepared)
    for name, value in prepared.items():
        if isinstance(value, np.ndarray | Tensor):
            moved[name] = to_device(value, device)
    return moved

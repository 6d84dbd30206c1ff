"""What the families of published VLMs share: their processor, their pixels, and weights under the files' names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers import AutoProcessor
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import SizeDict
from transformers.video_utils import VideoMetadata

from motley.errors import MotleyError, first_line
from motley.models.blueprint import Fill, Network, Shape, Stored, from_file, renamed
from motley.models.connectors.connector import Connector, ConnectorBlueprint
from motley.models.encoders.frames import FPS, FrameSampling, spread
from motley.models.encoders.layered import Renames
from motley.models.encoders.packed_vit import VitShape
from motley.models.encoders.pixels import normalisation
from motley.models.encoders.protocol import EncoderBlueprint, TensorParallelPlan
from motley.models.source import Source, StoredTensor, edited
from motley.recipe import Encoder
from motley.schedule.media_layout import MediaSize
from motley.schedule.packs import ATTENTION_PACE

MOST_FRAMES = 768  # where a processor would take every frame of any video


def read_processor(source: Source) -> Any:
    try:
        processor = AutoProcessor.from_pretrained(source.folder, trust_remote_code=False)
    except Exception as error:  # it loads a tokenizer too, whose library raises plain exceptions
        raise source.error(f"has no usable processor: {first_line(error)}") from None
    if not hasattr(processor, "image_processor"):
        raise source.error("has no image processor (preprocessor_config.json)")
    return processor


def refuse_settings(source: Source, settings: Encoder, *names: str) -> None:
    for name in names:
        if getattr(settings, name) is not None:
            kind = source.config.model_type
            raise MotleyError(f"{source.key}.{name}: a published {kind} model decides that itself; leave it out")


def as_tensor(image: Image) -> Tensor:
    """[3, height, width] in bytes."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def resized(processor: Any, pixels: Tensor, height: int, width: int) -> Tensor:
    """With the filter and the library that an image or video processor uses."""
    return TorchvisionBackend.resize(processor, pixels, SizeDict(height=height, width=width), processor.resample)


@dataclass(frozen=True)
class Frames:
    """The frames that are taken of a video."""

    numbers: list[int]
    fps: float  # of the video, so that a number over it is a time

    @staticmethod
    def of(size: MediaSize, processor: Any, most: int | None) -> "Frames":
        """As a video processor chooses them. `most` bounds them where it does not choose."""
        fps = size.fps or processor.fps or FPS  # a list of frames is taken to have been sampled as the model samples
        if size.presampled or not processor.do_sample_frames or size.frame_count == 1:
            return Frames(spread(size.frame_count, min(size.frame_count, most or MOST_FRAMES)), fps)
        metadata = VideoMetadata(size.frame_count, fps, size.width, size.height, duration=size.frame_count / fps)
        chosen = processor.sample_frames(metadata=metadata, num_frames=processor.num_frames, fps=processor.fps)
        return Frames(np.minimum(np.asarray(chosen), size.frame_count - 1).tolist(), fps)


class PublishedTower(Network):
    """It takes pixels as bytes, and normalises them on the device."""

    scale: Tensor
    shift: Tensor

    def __init__(self, processor: Any) -> None:
        super().__init__()
        scale, shift = normalisation(processor.image_processor)
        self.register_buffer("scale", torch.tensor(scale, dtype=torch.float32), persistent=False)
        self.register_buffer("shift", torch.tensor(shift, dtype=torch.float32), persistent=False)

    def normalised(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        """`pixels` is [..., 3, height, width]."""
        return torch.addcmul(self.shift, pixels, self.scale).to(dtype)


class PublishedEncoder(EncoderBlueprint):
    """The blueprint of a tower that is made of `VitLayer`s."""

    marker_weight: ClassVar[str]  # by which its weights are found among the whole model's
    names: ClassVar[Renames]  # from its weights' names to those in files
    shape: VitShape

    def __init__(self, source: Source, settings: Encoder, whole: Source | None) -> None:
        assert whole is not None
        refuse_settings(source, settings, "image_size", "feature_layer")
        self.source = source
        self.config = edited(source.config.vision_config, settings.config, source.key)
        self.from_files = settings.init == "pretrained"
        self.frame_sampling = FrameSampling(settings.fps, settings.max_frames)
        self.processor = read_processor(whole)
        if video_processor := getattr(self.processor, "video_processor", None):
            pairs = zip(normalisation(self.processor.image_processor), normalisation(video_processor), strict=True)
            if not all(np.allclose(of_images, of_videos) for of_images, of_videos in pairs):
                raise source.error("has a video processor that normalises pixels otherwise than its image processor")

    def code_version(self) -> str | None:
        return None if self.version is None else f"{self.source.config.model_type}/{self.version}"

    def fit(self, merge: int) -> None:
        self.attention_parity = max(round(6 * self.shape.width * ATTENTION_PACE / merge**2), 1)

    def tensor_parallel_plan(self) -> TensorParallelPlan:
        return self.shape.tensor_parallel_plan()

    def stored(self, name: str, shape: Shape) -> Stored:
        return Stored(renamed(name, self.names))

    def pretrained(self, name: str, shape: Shape) -> Fill | None:
        return from_file(self.source, self._tensors, self.stored(name, shape), shape) if self.from_files else None

    @cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        return self.source.under(self.marker_weight)


@dataclass
class PublishedConnector(ConnectorBlueprint):
    """The blueprint of a connector whose weights have the names that files give them."""

    make: Callable[[], Connector]
    outputs: int
    merge: int
    source: Source | None
    marker_weights: Sequence[str]  # by one of which its weights are found among the whole model's
    file_names: Renames = ()  # from other names that files may have to its own

    def build(self) -> Connector:
        return self.make()

    def pretrained(self, name: str, shape: Shape) -> Fill | None:
        return from_file(self.source, self._tensors, Stored(name), shape) if self.source else None

    @cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        assert self.source is not None
        present = (marker for marker in self.marker_weights if any(key.endswith(marker) for key in self.source.tensors))
        tensors = self.source.under(next(present, self.marker_weights[0]))
        return {renamed(key, self.file_names): tensor for key, tensor in tensors.items()}

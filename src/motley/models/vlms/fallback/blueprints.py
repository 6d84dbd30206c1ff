"""The blueprints of the three parts of a vision-language model that transformers runs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import PIL.Image
import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, PreTrainedConfig

from motley.errors import MotleyError
from motley.models.blueprint import Blueprint, Fill, Shape
from motley.models.connectors.connector import ConnectorBlueprint
from motley.models.encoders.frames import FrameSampling
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.llm.fallback_blueprint import FallbackBlueprint
from motley.models.source import Source
from motley.models.vlms.fallback.bounds import bound_images, bound_videos, chosen_frames
from motley.models.vlms.fallback.networks import FallbackVlm, InlineConnector, InlineTower
from motley.models.vlms.fallback.parts import Parts, take_out
from motley.models.vlms.fallback.processing import PROBE_SIDE, Medium, Processing, frame_size
from motley.models.vlms.published import Frames, as_tensor, refuse_settings
from motley.recipe import Encoder
from motley.schedule.media_layout import IMAGE, VIDEO, MediaLayout, MediaSize, Patches
from motley.schedule.packs import Packing

PROBE_IMAGE = MediaSize(IMAGE, 4 * PROBE_SIDE, 3 * PROBE_SIDE)
PROBE_VIDEO = MediaSize(VIDEO, PROBE_SIDE, PROBE_SIDE, frame_count=4, fps=2.0, presampled=True)
LARGE_IMAGES = ((2048, 2048), (2560, 1440), (1024, 3072))  # on which `max_tokens` is tried


class FallbackVlmBlueprint(FallbackBlueprint):
    """Its `config` is the whole model's. Its network is that model less the tower and the connector."""

    auto_class = AutoModelForImageTextToText

    def __init__(self, source: Source, config: PreTrainedConfig, pretrained: bool) -> None:
        try:
            super().__init__(source, config, pretrained)
        except ImportError as error:
            raise source.error(f"needs another package: {' '.join(str(error).split())}") from None
        self.parts = Parts.of(self._pristine)

    def _check_kind(self) -> None:
        model = self._pristine
        if not model.can_generate() or model.get_output_embeddings() is None:
            raise self.source.error(f"is a {self.config.model_type} model, which does not write text token by token")

    def build(self, layers: range | None = None) -> FallbackVlm:
        model = self._skeleton()
        take_out(model, self.parts.connector)
        take_out(model, self.parts.tower)
        return FallbackVlm(model, self.depth, self.top_k)

    def build_tower(self) -> InlineTower:
        model = self._skeleton()
        take_out(model, self.parts.connector)
        return InlineTower(take_out(model, self.parts.tower), self.parts.tower)

    def build_connector(self) -> InlineConnector:
        return InlineConnector(take_out(self._skeleton(), self.parts.connector), self.parts.connector)

    def packing(self, micro_tokens: int) -> Packing:
        """No pack has room for a second sample."""
        return Packing(1, padded=True)

    def unused(self, name: str) -> bool:
        return self.parts.is_unused(name)


class _InlinePart(Blueprint):
    """Its weights have the names that they have in the whole model."""

    llm: FallbackVlmBlueprint
    from_files: bool

    def stable_name(self, name: str) -> str:
        return self.llm.stable_name(name)

    def pretrained(self, name: str, shape: Shape) -> Fill | None:
        return self.llm.from_weight_files(name) if self.from_files else None

    def fresh(self, name: str, shape: Shape, seed: int) -> Fill:
        return self.llm.fresh(name, shape, seed)


class InlineEncoderBlueprint(_InlinePart, EncoderBlueprint):
    """A medium is one item. Its `patches` are one row, of all its tokens from the first feature to the last."""

    is_inline = True

    def __init__(self, llm: FallbackVlmBlueprint, source: Source, settings: Encoder, processor: Any) -> None:
        self.llm = llm
        self.source = source
        self.from_files = settings.init == "pretrained"
        self.width = llm.width
        self.processor = processor
        self.frame_sampling = FrameSampling(settings.fps, settings.max_frames)
        self._layouts: dict[tuple[MediaSize, ...], list[MediaLayout]] = {}
        self._kind = llm.config.model_type
        refuse_settings(source, settings, "image_size", "min_tokens", "feature_layer")

        feature_ids = [getattr(llm.config, f"{kind}_token_id", None) for kind in (IMAGE, VIDEO)]
        try:
            self.processing = Processing(processor, [token for token in feature_ids if token is not None])
        except ValueError as error:
            raise llm.source.error(f"cannot be trained, since its processor fails on an image: {error}") from None
        self.media_tokens = self.processing.media_tokens
        if settings.max_tokens:
            self._bound_images(settings.max_tokens)
        self._take_video()
        self.lays_out_jointly = self._depends_on_other_media()

    def _bound_images(self, max_tokens: int) -> None:
        key = f"{self.source.key}.max_tokens"
        if not bound_images(self.processor, max_tokens):
            raise MotleyError(f"{key}: the processor of a {self._kind} model has no means to bound that; leave it out")
        try:
            most = max(self.processing.count_features(MediaSize(IMAGE, *size)) for size in LARGE_IMAGES)
        except ValueError as error:
            raise MotleyError(f"{key}: the processor of this {self._kind} model fails with it: {error}") from None
        if most > max_tokens:
            raise MotleyError(
                f"{key}: the processor of this {self._kind} model gives an image {most} even so; raise it"
            )

    def _take_video(self) -> None:
        """If the processor can."""
        if videos := getattr(self.processor, "video_processor", None):
            bound_videos(videos, self.frame_sampling)
            with suppress(ValueError):
                self.processing.learn(Medium.blank(PROBE_VIDEO, Frames([0, 1, 2, 3], PROBE_VIDEO.fps)))
        if VIDEO not in self.media_tokens and self.frame_sampling != FrameSampling():
            name = "fps" if self.frame_sampling.fps else "max_frames"
            raise MotleyError(f"{self.source.key}.{name}: this {self._kind} model takes no video; leave it out")

    def _depends_on_other_media(self) -> bool:
        """MiniCPM-V numbers a sample's images, and LLaVA-OneVision cuts an image into tiles only if it is alone."""
        for size in (PROBE_IMAGE, PROBE_VIDEO):
            with suppress(ValueError):  # a processor may take only one of a kind
                if size.kind in self.media_tokens and self.joint_layouts((size, size)) != [self.layout(size)] * 2:
                    return True
        return False

    def build(self) -> InlineTower:
        return self.llm.build_tower()

    def kinds(self) -> tuple[str, ...]:
        return tuple(self.media_tokens)

    def layout(self, size: MediaSize) -> MediaLayout:
        (layout,) = self.joint_layouts((size,))
        return layout

    def joint_layouts(self, sizes: tuple[MediaSize, ...]) -> list[MediaLayout]:
        if sizes not in self._layouts:
            self._layouts[sizes] = self.processing.layouts([(size, self._frames(size)) for size in sizes])
        return self._layouts[sizes]

    def patches(self, width: int, height: int, /) -> Patches:
        return self.layout(MediaSize(IMAGE, width, height)).pieces[0].patches

    def reduce_frame(self, frame: PIL.Image.Image, frames: int) -> PIL.Image.Image:
        return frame.resize(frame_size(*frame.size, frames), PIL.Image.Resampling.BICUBIC)

    def join_frames(self, frames: Sequence[PIL.Image.Image], patches: Patches) -> Tensor:
        joined = torch.empty((len(frames), 3, frames[0].height, frames[0].width), dtype=torch.uint8)
        for place, frame in zip(joined, frames, strict=True):
            place.copy_(as_tensor(frame))
        return joined

    def medium(self, size: MediaSize, decoded: PIL.Image.Image | Tensor) -> Medium:
        """An image, or the result of `join_frames`, with all that the processor needs to know of it."""
        return Medium.of(size, decoded, self._frames(size))

    def prepare(self, items: Sequence[Any], /) -> Mapping[str, Any]:
        raise TypeError("this encoder's inputs are made sample by sample, by `processing.model_inputs`")

    def _frames(self, size: MediaSize) -> Frames | None:
        return chosen_frames(self.processor.video_processor, size, self.frame_sampling) if size.kind == VIDEO else None


class InlineConnectorBlueprint(_InlinePart, ConnectorBlueprint):
    merge = 1

    def __init__(self, llm: FallbackVlmBlueprint, encoder: InlineEncoderBlueprint) -> None:
        self.llm = llm
        self.from_files = encoder.from_files
        self.source = encoder.source if self.from_files else None
        self.width = self.outputs = llm.width

    def build(self) -> InlineConnector:
        return self.llm.build_connector()

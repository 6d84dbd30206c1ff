"""AyaVision: LLaVA on tiles with markers, and with a projector that merges features, normalises them, and is gated."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import transformers
from PIL.Image import Image
from transformers import PreTrainedConfig

from motley.errors import MotleyError
from motley.models.connectors.connector import ConnectorBlueprint
from motley.models.connectors.projector import ProjectorBlueprint
from motley.models.encoders import encoder_blueprint
from motley.models.encoders.pixels import PROCESSOR_FILES
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.encoders.vision import VisionBlueprint
from motley.models.source import Source
from motley.models.tower import Tower
from motley.models.vlms.llava import Llava, common_config, feature_width, use_trained_features
from motley.models.vlms.published import read_processor, refuse_settings
from motley.recipe import Encoder
from motley.schedule.media_layout import IMAGE, MediaLayout, MediaSize, MediaTokens, Piece


class TiledEncoder(VisionBlueprint):
    """It takes the tiles that AyaVision's processor cuts, each as an item."""

    version = 1

    def __init__(self, square: VisionBlueprint, settings: Encoder, processor: Any) -> None:
        """`square` is the same encoder for whole images."""
        source = square.source
        refuse_settings(source, settings, "image_size", "min_tokens", "fps", "max_frames")
        super().__init__(square.family, source, square.config, replace(settings, max_tokens=None))
        self.processor = processor
        self.media_tokens = {IMAGE: MediaTokens(processor.image_token, feature=processor.img_patch_token)}
        if settings.max_tokens:
            tile_tokens = (self.side // source.config.downsample_factor) ** 2
            if settings.max_tokens < tile_tokens:
                raise MotleyError(
                    f"{source.key}.max_tokens: a tile takes {tile_tokens} tokens, so it must be at least that"
                )
            images = processor.image_processor
            beside_whole = settings.max_tokens // tile_tokens - 1
            images.max_patches = min(images.max_patches, max(beside_whole, 1))
            images.min_patches = min(images.min_patches, images.max_patches)

    def code_version(self) -> str:
        return f"aya_vision/{self.version}"

    def kinds(self) -> tuple[str, ...]:
        return (IMAGE,)

    def layout(self, size: MediaSize) -> MediaLayout:
        processor = self.processor
        tiles = processor.image_processor.get_number_of_image_patches(
            size.height, size.width, {"crop_to_patches": True}
        )
        tile = Piece((self.side, self.side))
        segments: list[str | Piece] = [processor.start_of_img_token]
        for number in range(1, tiles):
            segments += [f"{processor.tile_token}_{number}", tile]
        return MediaLayout((*segments, processor.tile_global_token, tile, processor.end_of_img_token))

    def cut(self, medium: Image) -> Sequence[Any]:
        options = {"crop_to_patches": True, "do_rescale": False, "do_normalize": False}
        return self.processor.image_processor([medium], **options)["pixel_values"]

    def prepare(self, tiles: Sequence[Any]) -> dict[str, np.ndarray]:
        return {"pixels": np.stack([np.asarray(tile) for tile in tiles])}


class AyaVision(Llava):
    def encoder(self, source: Source, settings: Encoder, whole: Source | None) -> EncoderBlueprint:
        if whole is None or not _has_tiling_processor(whole):
            return super().encoder(source, settings, whole)
        square = encoder_blueprint(source, replace(settings, min_tokens=None, max_tokens=None))
        assert isinstance(square, VisionBlueprint)
        encoder = TiledEncoder(square, settings, read_processor(whole))
        use_trained_features(encoder, settings)
        return encoder

    def connector(self, source: Source, encoder: EncoderBlueprint) -> ProjectorBlueprint:
        config = source.config
        llm_width = config.text_config.hidden_size
        return ProjectorBlueprint(
            inputs=feature_width(config),
            inner=getattr(config, "alignment_intermediate_size", llm_width) // 2,
            outputs=llm_width,
            merge=config.downsample_factor,
            gated=True,
            eps=config.adapter_layer_norm_eps,
            source=source,
        )

    def fits(self, projector: ConnectorBlueprint) -> bool:
        return isinstance(projector, ProjectorBlueprint) and projector.gated

    def config(self, text: PreTrainedConfig, tower: Tower, image_id: int) -> PreTrainedConfig:
        assert isinstance(tower.projector, ProjectorBlueprint)
        text.logit_scale = 1.0  # newer versions of the class read it from any text config
        return transformers.AyaVisionConfig(
            downsample_factor=tower.projector.merge,
            adapter_layer_norm_eps=tower.projector.eps,
            alignment_intermediate_size=2 * tower.projector.inner,
            architectures=["AyaVisionForConditionalGeneration"],
            **common_config(text, tower, image_id),
        )


def _has_tiling_processor(source: Source) -> bool:
    """A model of this class that was built from parts has LLaVA's processor instead."""
    files = [source.folder / name for name in PROCESSOR_FILES]
    return any(b"AyaVisionProcessor" in file.read_bytes() for file in files if file.exists())

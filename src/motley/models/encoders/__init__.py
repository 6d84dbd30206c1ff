"""Encoders by transformers' `model_type`."""

from collections.abc import Callable
from functools import partial

from transformers import PreTrainedConfig

from motley.errors import either
from motley.models.encoders import clip, dinov2, radio, siglip, vit
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.encoders.vision import VisionBlueprint
from motley.models.source import Source, edited
from motley.recipe import Encoder

Maker = Callable[[Source, PreTrainedConfig, Encoder], EncoderBlueprint]

ENCODERS: dict[str, Maker] = {
    "siglip_vision_model": partial(VisionBlueprint, siglip.FAMILY),
    "clip_vision_model": partial(VisionBlueprint, clip.FAMILY),
    "dinov2": partial(VisionBlueprint, dinov2.FAMILY),
    "vit": partial(VisionBlueprint, vit.FAMILY),
    "radio": partial(VisionBlueprint, radio.FAMILY),
}


def register(model_type: str, maker: Maker) -> None:
    """Let recipes use encoders of this `model_type`."""
    ENCODERS[model_type] = maker


def encoder_blueprint(source: Source, settings: Encoder) -> EncoderBlueprint:
    """The source's encoder: the model itself, or its vision tower."""
    config = getattr(source.config, "vision_config", source.config)
    if config.model_type not in ENCODERS:
        raise source.error(f"is of type {config.model_type}; an encoder must be of type {either(ENCODERS)}")
    return ENCODERS[config.model_type](source, edited(config, settings.config, source.key), settings)

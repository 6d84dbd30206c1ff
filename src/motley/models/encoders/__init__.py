"""The registry of encoders, by transformers' `model_type`."""

from collections.abc import Callable
from functools import partial

from transformers import PreTrainedConfig

from motley.errors import MotleyError, either
from motley.models.encoders import clip, dinov2, radio, siglip, siglip2, vit, wav2vec2, whisper
from motley.models.encoders.frames import FrameSampling
from motley.models.encoders.native import image_blueprint
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.source import Source, edited
from motley.recipe import Encoder

Maker = Callable[[Source, PreTrainedConfig, Encoder], EncoderBlueprint]

ENCODERS: dict[str, Maker] = {
    "siglip_vision_model": partial(image_blueprint, siglip.FAMILY),
    "siglip2_vision_model": partial(image_blueprint, siglip2.FAMILY),
    "clip_vision_model": partial(image_blueprint, clip.FAMILY),
    "dinov2": partial(image_blueprint, dinov2.FAMILY),
    "vit": partial(image_blueprint, vit.FAMILY),
    "radio": partial(image_blueprint, radio.FAMILY),
    "whisper": whisper.WhisperBlueprint,
    "wav2vec2": wav2vec2.Wav2Vec2Blueprint,
}


def register(model_type: str, maker: Maker) -> None:
    """Let recipes use encoders of this `model_type`."""
    ENCODERS[model_type] = maker


def encoder_blueprint(source: Source, settings: Encoder, modality: str = "image") -> EncoderBlueprint:
    """The blueprint of the source's encoder, which is the model itself or its vision tower."""
    config = getattr(source.config, "vision_config", source.config)
    if config.model_type not in ENCODERS:
        raise source.error(f"is of type {config.model_type}; an encoder must be of type {either(ENCODERS)}")
    make_blueprint = ENCODERS[config.model_type]
    blueprint = make_blueprint(source, edited(config, settings.config, source.key), settings)
    if blueprint.modality != modality:
        raise MotleyError(f"{source.key}.modality: is {modality}, but {source.name} takes {blueprint.modality}")
    blueprint.frame_sampling = FrameSampling(settings.fps, settings.max_frames)
    return blueprint

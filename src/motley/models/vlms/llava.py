"""LLaVA-1.5: a vision transformer of one input size, an MLP, and any language model."""

from typing import Any

import numpy as np
import transformers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from motley.models.connectors.connector import ConnectorBlueprint
from motley.models.connectors.projector import STORED_PREFIX, ProjectorBlueprint
from motley.models.encoders import encoder_blueprint
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.encoders.vision import ImageBlueprint, VisionBlueprint
from motley.models.source import Source
from motley.models.tower import Tower
from motley.models.vlms.family import ComposableFamily, VlmPart
from motley.recipe import Encoder

PREFIXES: dict[VlmPart, str] = {
    "body": "language_model.model.",
    "head": "language_model.",
    "encoder": "vision_tower.",
    "projector": STORED_PREFIX,
}
# Published files hold these a level deeper than transformers does in memory, and servers take only that.
NESTED_TOWERS = ("clip_vision_model", "siglip_vision_model")


class Llava(ComposableFamily):
    def encoder(self, source: Source, settings: Encoder, whole: Source | None) -> EncoderBlueprint:
        encoder = encoder_blueprint(source, settings)
        use_trained_features(encoder, settings)
        return encoder

    def connector(self, source: Source, encoder: EncoderBlueprint) -> ProjectorBlueprint:
        config = source.config
        return ProjectorBlueprint(
            inputs=feature_width(config),
            inner=config.text_config.hidden_size,
            outputs=config.text_config.hidden_size,
            merge=1,
            gated=False,
            activation=config.projector_hidden_act,
            bias=config.multimodal_projector_bias,
            source=source,
        )

    def fits(self, projector: ConnectorBlueprint) -> bool:
        return (
            isinstance(projector, ProjectorBlueprint) and not projector.gated and projector.inner == projector.outputs
        )

    def stored(self, part: VlmPart, key: str, tower: Tower) -> str:
        if part == "encoder" and _vision_encoder(tower).config.model_type in NESTED_TOWERS:
            key = f"vision_model.{key}"
        return PREFIXES[part] + key

    def config(self, text: PreTrainedConfig, tower: Tower, image_id: int) -> PreTrainedConfig:
        assert isinstance(tower.projector, ProjectorBlueprint)
        return transformers.LlavaConfig(
            projector_hidden_act=tower.projector.activation,
            multimodal_projector_bias=tower.projector.bias,
            image_seq_length=tower.rows(1, 1),
            architectures=["LlavaForConditionalGeneration"],
            **common_config(text, tower, image_id),
        )

    def processor(self, tower: Tower, tokenizer: PreTrainedTokenizerBase, image_token: str) -> ProcessorMixin:
        encoder = _vision_encoder(tower)
        return transformers.LlavaProcessor(
            image_processor=encoder.preprocessor.image_processor,
            tokenizer=tokenizer,
            patch_size=encoder.config.patch_size * tower.projector.merge,
            vision_feature_select_strategy=_select_strategy(encoder),
            num_additional_image_tokens=encoder.class_tokens,
            chat_template=tokenizer.chat_template,
            image_token=image_token,
        )


def use_trained_features(encoder: EncoderBlueprint, settings: Encoder) -> None:
    """Has a model's own encoder give the features that its projector was trained on."""
    if not isinstance(encoder, ImageBlueprint):
        return
    config = encoder.source.config
    if isinstance(encoder, VisionBlueprint):  # at native resolution, exactly the class tokens are dropped
        encoder.dropped_tokens = 1 if config.vision_feature_select_strategy == "default" else 0
    if settings.feature_layer is None:
        encoder.select_feature_layers(np.atleast_1d(config.vision_feature_layer).tolist())


def feature_width(config: PreTrainedConfig) -> int:
    """The hidden states of the chosen layers stand side by side."""
    return config.vision_config.hidden_size * np.size(config.vision_feature_layer)


def common_config(text: PreTrainedConfig, tower: Tower, image_id: int) -> dict[str, Any]:
    """The fields that LLaVA's config shares with those of its kind."""
    encoder = _vision_encoder(tower)
    layers_from_end = [tap - encoder.config.num_hidden_layers - 1 for tap in encoder.feature_layers]
    return {
        "vision_config": encoder.config,
        "text_config": text,
        "image_token_index": image_id,
        "vision_feature_layer": layers_from_end[0] if len(layers_from_end) == 1 else layers_from_end,
        "vision_feature_select_strategy": _select_strategy(encoder),
        "tie_word_embeddings": text.tie_word_embeddings,
    }


def _vision_encoder(tower: Tower) -> VisionBlueprint:
    assert isinstance(tower.encoder, VisionBlueprint)
    return tower.encoder


def _select_strategy(encoder: VisionBlueprint) -> str:
    return "default" if encoder.dropped_tokens else "full"

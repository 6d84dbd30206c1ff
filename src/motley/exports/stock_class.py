"""Whether one of transformers' own classes computes the same function as a model, and with which config."""

from typing import cast

import transformers
from transformers import PreTrainedConfig

from motley.models.assembly import Assembly, Tower
from motley.models.encoders.native import NativeBlueprint
from motley.models.encoders.vision import VisionBlueprint
from motley.models.llm.protocol import LanguageBlueprint
from motley.models.source import in_fp32

LOGIT_SETTINGS = ("logits_scaling", "logit_scale", "final_logit_softcapping", "lm_head_multiplier", "lm_head_bias")


def why_no_stock_class(assembly: Assembly) -> str | None:
    if not assembly.towers:
        return None
    if len(assembly.towers) > 1:
        return "it has several encoders"
    ((name, tower),) = assembly.towers.items()
    if tower.encoder.modality == "audio":
        return "the speech classes pad or pool audio in ways of their own"
    if isinstance(tower.encoder, NativeBlueprint) or getattr(tower.encoder, "tiles", None):
        return f"encoders.{name} gives each image its own number of tokens"
    if not isinstance(tower.encoder, VisionBlueprint):
        return f"encoders.{name} is not one of Motley's vision families"
    if tower.encoder.dropped > 1:
        return f"they drop at most one class token, and encoders.{name} has {tower.encoder.dropped}"
    if not tower.projector.gated and tower.projector.inner != tower.projector.outputs:
        return f"without merging, encoders.{name}.projector.width must be the LLM's, {tower.projector.outputs}"
    config = assembly.llm.config
    if setting := next((name for name in LOGIT_SETTINGS if getattr(config, name, None) not in (None, 0, 1)), None):
        return f"Llava and AyaVision would drop the LLM's {setting}"
    if getattr(config, "hidden_size_per_layer_input", None):
        return "Llava and AyaVision hand the LLM embeddings, but it feeds its layers from token ids"
    if config.model_type == "falcon_h1" and config.embedding_multiplier != 1:
        return "Llava and AyaVision would drop the LLM's embedding_multiplier"
    return None


def stock_config(assembly: Assembly, tower: Tower, image_id: int, vocabulary: int) -> PreTrainedConfig:
    encoder, projector, text = cast(VisionBlueprint, tower.encoder), tower.projector, in_fp32(assembly.llm.config)
    text.vocab_size, text.tie_word_embeddings = vocabulary, ties_head(assembly.llm)
    layers = [tap - encoder.config.num_hidden_layers - 1 for tap in encoder.taps]
    shared = {
        "vision_config": in_fp32(encoder.config),
        "text_config": text,
        "image_token_index": image_id,
        "vision_feature_layer": layers[0] if len(layers) == 1 else layers,
        "vision_feature_select_strategy": "default" if encoder.dropped else "full",
        "tie_word_embeddings": text.tie_word_embeddings,
        "dtype": "float32",
    }
    if projector.gated:
        text.logit_scale = 1.0  # newer AyaVision reads it from any text config
        return transformers.AyaVisionConfig(
            downsample_factor=projector.merge,
            adapter_layer_norm_eps=projector.eps,
            alignment_intermediate_size=2 * projector.inner,
            architectures=["AyaVisionForConditionalGeneration"],
            **shared,
        )
    return transformers.LlavaConfig(
        projector_hidden_act=projector.activation,
        multimodal_projector_bias=projector.bias,
        image_seq_length=tower.rows(1, 1),
        architectures=["LlavaForConditionalGeneration"],
        **shared,
    )


def ties_head(llm: LanguageBlueprint) -> bool:
    """The stock classes can tie the head only to embeddings of this one name. Any others are written twice."""
    return llm.tied() and f"{llm.body}embed_tokens.weight" in llm.vocabulary_keys()

"""Which models transformers can run whole, and which of a recipe's settings they take."""

import copy
from dataclasses import replace
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedConfig

from motley.errors import MotleyError
from motley.models.llm.fallback_blueprint import media_parts
from motley.models.source import Source, edited
from motley.models.vlms import MOTLEY_TYPE, vlm_family
from motley.models.vlms.fallback.blueprints import FallbackVlmBlueprint
from motley.models.vlms.published import read_processor
from motley.recipe import Encoder, Recipe
from motley.recipe.schema import LLM, key_of, modality_of
from motley.schedule.media_layout import IMAGE


def is_other_vlm(source: Source) -> bool:
    """Whether transformers has this as a vision-language model, and no family of Motley's does."""
    config = source.config
    is_motleys = vlm_family(source) or config.model_type == MOTLEY_TYPE
    if is_motleys or type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    return bool(media_parts(config) or config.sub_configs or config.is_encoder_decoder)


def usable_processor(source: Source, recipe: Recipe) -> Any:
    """The processor of a causal model with a chat template. Any other kind is refused."""
    config = source.config
    kind = config.model_type
    if config.is_encoder_decoder or getattr(config.get_text_config(), "is_encoder_decoder", False):
        raise source.error(f"is an encoder-decoder model ({kind}), and only causal ones can be trained")
    processor = read_processor(source)
    if not hasattr(getattr(processor, "tokenizer", None), "backend_tokenizer"):
        raise source.error("has no tokenizer.json in its processor")
    processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
    if not processor.chat_template and not recipe.data.chat_template:
        raise source.error(f"is a {kind} model without a chat template; give it one as data.chat_template")
    return processor


def edited_config(source: Source, recipe: Recipe, name: str, settings: Encoder) -> PreTrainedConfig:
    """The whole model's, with `llm.config` in that of its language model and the encoder's in that of its tower."""
    config = copy.deepcopy(source.config)
    for field, changes, module in ("text_config", recipe.llm.config, LLM), ("vision_config", settings.config, name):
        if not changes:
            continue
        if getattr(config, field, None) is None:
            raise MotleyError(f"{key_of(module)}.config: a {config.model_type} model has no {field}; leave it out")
        setattr(config, field, edited(getattr(config, field), changes, key_of(module)))
    return config


def keeps_tower_as_causal_lm(config: PreTrainedConfig) -> bool:
    """Whether `AutoModelForCausalLM` gives the whole model, as it does for Gemma 3."""
    kind = type(config)
    return kind in MODEL_FOR_CAUSAL_LM_MAPPING and MODEL_FOR_CAUSAL_LM_MAPPING[kind].config_class is kind


def own_tower_settings(recipe: Recipe, source: Source) -> tuple[str, Encoder]:
    """The name and the settings of the model's tower. Those that only Motley's own families can follow are refused."""
    runs_whole = f"{source.config.model_type} trains through transformers"
    encoders = recipe.encoders or {IMAGE: Encoder(init=recipe.llm.init)}
    for number, (name, settings) in enumerate(encoders.items()):
        is_own = settings.model in (None, source.name) and settings.revision in (
            None,
            recipe.llm.revision,
            source.revision,
        )
        if modality_of(name, settings) != IMAGE:
            raise MotleyError(f"{key_of(name)}: {runs_whole}, with images and video but no audio; leave it out")
        if number > 0 or not is_own:
            raise MotleyError(
                f"{key_of(name)}: {runs_whole}, with its own tower and no other encoder. "
                "Leave this one out, or start from a text-only model"
            )
    ((name, settings),) = encoders.items()
    key = key_of(name)
    unfit = {
        f"{key}.prefetch": settings.prefetch,
        f"{key}.cache": settings.cache,
        f"{key}.projector.merge": settings.projector.merge,
        f"{key}.projector.width": settings.projector.width,
        "train.wave": recipe.train.wave,
    }
    for setting, value in unfit.items():
        if value:
            raise MotleyError(f"{setting}: {runs_whole}, whose forward pass runs its own tower; leave it out")
    return name, replace(settings, model=recipe.llm.model, revision=source.revision)


def without_absent_parts(name: str, settings: Encoder, llm: FallbackVlmBlueprint) -> Encoder:
    """Some models embed patches without a tower, and some turn images into tokens without a connector."""
    if not llm.parts.tower and settings.train != "frozen":
        raise MotleyError(f"{key_of(name)}.train: a {llm.config.model_type} model has no tower to train; leave it out")
    if not llm.parts.connector:
        return replace(settings, projector=replace(settings.projector, train="frozen"))
    return settings

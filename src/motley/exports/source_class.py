"""The class, config and processor of a model that is one source: a text model, or a published VLM."""

import copy
from typing import Any

import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from motley.errors import MotleyError
from motley.models.assembly import Assembly
from motley.models.encoders.layered import LayeredBlueprint
from motley.models.encoders.vision import VisionBlueprint
from motley.models.llm.fallback_blueprint import FallbackBlueprint
from motley.models.source import edited
from motley.models.vlms import vlm_family
from motley.models.vlms.published import read_processor
from motley.recipe.schema import LLM


def own_processor(assembly: Assembly) -> Any:
    """A published VLM's processor with the recipe's bounds, if that prepares the run's media. Else None."""
    if not assembly.is_published_vlm:
        return None
    (tower,) = assembly.towers.values()
    return tower.encoder.processor


def source_processor(assembly: Assembly) -> Any:
    """The source's processor, if it prepares media as the run does. Else None."""
    if not assembly.is_published_vlm:
        return None
    return own_processor(assembly) or _llava_processor(assembly)


def _llava_processor(assembly: Assembly) -> Any:
    """Motley prepares a LLaVA's images itself, as its processor does unless the recipe sizes them."""
    ((name, tower),) = assembly.towers.items()
    encoder = tower.encoder
    if not isinstance(encoder, VisionBlueprint) or encoder.tiles or assembly.recipe.encoders[name].image_size:
        return None
    try:
        processor = read_processor(assembly.llm.source)
    except MotleyError:
        return None
    return processor if isinstance(processor, transformers.LlavaProcessor) and processor.patch_size else None


def is_taken_apart(assembly: Assembly) -> bool:
    """Whether `llm.model` is a VLM whose language model is a part of its own."""
    return vlm_family(assembly.llm.source) is not None


def runs_in_transformers(assembly: Assembly, part: str) -> bool:
    """Whether transformers loads this part's weights, and names them. In a VLM of no family, it does so for all."""
    if not isinstance(assembly.llm, FallbackBlueprint):
        return False
    return part == LLM or not is_taken_apart(assembly)


def source_loader(assembly: Assembly) -> Any:
    """The auto class that loads the whole source."""
    is_vlm = assembly.is_published_vlm or is_taken_apart(assembly)
    return AutoModelForImageTextToText if is_vlm else AutoModelForCausalLM


def source_config(assembly: Assembly) -> PreTrainedConfig:
    """The whole source's config, with the recipe's edits."""
    llm = assembly.llm
    if not is_taken_apart(assembly):
        return llm.config
    config = copy.deepcopy(llm.source.config)
    if assembly.recipe.llm.config or llm.differs_from_transformers:
        config.text_config = llm.config
        config.tie_word_embeddings = llm.tied()
    if not assembly.is_published_vlm:
        return config

    ((name, tower),) = assembly.towers.items()
    settings = assembly.recipe.encoders[name]
    if settings.config:
        config.vision_config = edited(config.vision_config, settings.config, tower.encoder.source.key)
    if settings.feature_layer is not None and isinstance(tower.encoder, LayeredBlueprint):
        config.vision_feature_layer = settings.feature_layer
    return config

"""Whether one of transformers' own classes computes the same function as a model, and which."""

from motley.exports.source_class import own_processor
from motley.models.assembly import Assembly
from motley.models.encoders.native import NativeBlueprint
from motley.models.encoders.vision import VisionBlueprint
from motley.models.llm.protocol import LanguageBlueprint
from motley.models.tower import Tower
from motley.models.vlms import VLMS
from motley.models.vlms.family import ComposableFamily

LOGIT_SETTINGS = ("logits_scaling", "logit_scale", "final_logit_softcapping", "lm_head_multiplier", "lm_head_bias")


def stock_family(tower: Tower) -> ComposableFamily | None:
    """The first family whose class has this tower's kind of projector."""
    families = (family for family in VLMS.values() if isinstance(family, ComposableFamily))
    return next((family for family in families if family.fits(tower.projector)), None)


def why_no_stock_class(assembly: Assembly) -> str | None:
    if not assembly.towers or own_processor(assembly):
        return None
    if len(assembly.towers) > 1:
        return "it has several encoders"
    ((name, tower),) = assembly.towers.items()
    return _tower_problem(name, tower) or _llm_problem(assembly.llm)


def _tower_problem(name: str, tower: Tower) -> str | None:
    encoder = tower.encoder
    if encoder.modality == "audio":
        return "the speech classes pad or pool audio in ways of their own"
    if isinstance(encoder, NativeBlueprint) or getattr(encoder, "tiles", None):
        return f"encoders.{name} gives each image its own number of tokens"
    if not isinstance(encoder, VisionBlueprint):
        return f"encoders.{name} is not one of Motley's vision families"
    if encoder.dropped_tokens > 1:
        return f"they drop at most one class token, and encoders.{name} has {encoder.dropped_tokens}"
    if stock_family(tower) is None:
        return f"without merging, encoders.{name}.projector.width must be the LLM's, {tower.projector.outputs}"
    return None


def _llm_problem(llm: LanguageBlueprint) -> str | None:
    config = llm.config
    for setting in LOGIT_SETTINGS:
        if getattr(config, setting, None) not in (None, 0, 1):
            return f"Llava and AyaVision would drop the LLM's {setting}"
    if getattr(config, "hidden_size_per_layer_input", None):
        return "Llava and AyaVision hand the LLM embeddings, but it feeds its layers from token ids"
    if config.model_type == "falcon_h1" and config.embedding_multiplier != 1:
        return "Llava and AyaVision would drop the LLM's embedding_multiplier"
    return None


def ties_head(llm: LanguageBlueprint) -> bool:
    """The stock classes can tie the head only to embeddings of this one name. Any others are written twice."""
    return llm.tied() and f"{llm.body}embed_tokens.weight" in llm.vocabulary_keys()

"""Language models by transformers' `model_type`. A family maps a config and weight names to the one decoder."""

from transformers import PreTrainedConfig

from motley.models.families import llama, mamba2, mistral, nemotron_h, qwen2, qwen3, qwen3_5, qwen3_moe
from motley.models.families.family import DecoderBlueprint, Family
from motley.models.llm.fallback_blueprint import FallbackBlueprint
from motley.models.llm.protocol import LanguageBlueprint
from motley.models.source import Source

FAMILIES: dict[str, Family] = {
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_5_text": qwen3_5.FAMILY,
    "qwen3_5_moe_text": qwen3_5.FAMILY,
    "mamba2": mamba2.FAMILY,
    "nemotron_h": nemotron_h.FAMILY,
}


def register(model_type: str, family: Family) -> None:
    """Run language models of this `model_type` on Motley's decoder."""
    FAMILIES[model_type] = family


def language_blueprint(
    source: Source, config: PreTrainedConfig, pretrained: bool, family: Family | None = None, in_vlm: bool = False
) -> LanguageBlueprint:
    """`in_vlm`: the source is a vision-language model that Motley takes apart, which may have a `family` of its own."""
    if config.model_type not in source.fallback_types and (family := family or FAMILIES.get(config.model_type)):
        return DecoderBlueprint(family, source, config, pretrained)
    return FallbackBlueprint(source, config, pretrained, in_vlm)

"""Published vision-language models by transformers' `model_type`."""

from motley.models.source import Source
from motley.models.vlms.aya_vision import AyaVision
from motley.models.vlms.family import VlmFamily
from motley.models.vlms.llava import Llava
from motley.models.vlms.nemotron_h_omni import NemotronOmni
from motley.models.vlms.qwen2_5_vl import Qwen25Vl
from motley.models.vlms.qwen3_5 import Qwen35
from motley.models.vlms.qwen3_vl import Qwen3Vl
from motley.models.vlms.smolvlm import SmolVlm

MOTLEY_TYPE = "motley"  # the `model_type` of an export that no family fits

VLMS: dict[str, VlmFamily] = {
    "llava": Llava(),
    "aya_vision": AyaVision(),
    "idefics3": SmolVlm(),
    "smolvlm": SmolVlm(),
    "qwen2_5_vl": Qwen25Vl(),
    "qwen3_vl": Qwen3Vl(),
    "qwen3_vl_moe": Qwen3Vl(),
    "qwen3_5": Qwen35(),
    "qwen3_5_moe": Qwen35(),
    "nemotron_h_omni": NemotronOmni(),
}


def vlm_family(source: Source) -> VlmFamily | None:
    kind = source.config.model_type
    return None if kind in source.fallback_types else VLMS.get(kind)


def register(model_type: str, family: VlmFamily) -> None:
    """Take models of this `model_type` apart into an encoder, a projector and a language model."""
    VLMS[model_type] = family

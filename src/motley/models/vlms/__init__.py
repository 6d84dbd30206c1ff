"""Published vision-language models by transformers' `model_type`."""

from motley.models.vlms.aya_vision import AyaVision
from motley.models.vlms.family import VlmFamily
from motley.models.vlms.llava import Llava

MOTLEY_TYPE = "motley"  # the `model_type` of an export that no family fits

VLMS: dict[str, VlmFamily] = {
    "llava": Llava(),
    "aya_vision": AyaVision(),
}


def register(model_type: str, family: VlmFamily) -> None:
    """Take models of this `model_type` apart into an encoder, a projector and a language model."""
    VLMS[model_type] = family

"""CLIP's vision tower: SigLIP's layers, with a class token and a norm before them."""

from dataclasses import replace

from motley.models.encoders import siglip
from motley.models.encoders.layered import mark_built_in

FAMILY = replace(
    siglip.FAMILY,
    default_processor="CLIPImageProcessorPil",
    class_tokens=1,
    before_layers="pre_layrnorm",
    config_overrides=(),
)
mark_built_in("clip", FAMILY)

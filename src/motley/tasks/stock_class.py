"""Whether one of transformers' own classes computes the same function as a model."""

from motley.models.assembly import Assembly
from motley.models.encoders.native import NativeBlueprint
from motley.models.encoders.vision import VisionBlueprint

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
    return None

"""Checks that involve several keys, but neither a model nor the number of ranks."""

import re
from collections.abc import Iterator

from motley.recipe.parse import BadKey
from motley.recipe.schema import LLM, RIVALS, Encoder, Lora, Recipe, key_of


def check(recipe: Recipe) -> None:
    if recipe.llm.model is None:
        raise BadKey("llm.model", "is required: a hub name or a folder")
    if not recipe.data.train:
        raise BadKey("data.train", "names no file")
    for name, encoder in recipe.encoders.items():
        _check_encoder(name, encoder)
    for first, second in RIVALS:
        if getattr(recipe.train, first) is not None and getattr(recipe.train, second) is not None:
            raise BadKey(f"train.{second}", f"cannot be set together with train.{first}; keep one")
    if recipe.train.warmup > 1 and not float(recipe.train.warmup).is_integer():
        raise BadKey("train.warmup", "is a share of the run below 1, or a whole number of steps")
    if recipe.data.max_bad_share > 1:
        raise BadKey("data.max_bad_share", f"is a share from 0 to 1, got {recipe.data.max_bad_share}")
    if recipe.train.eval_every and not recipe.data.eval:
        raise BadKey("train.eval_every", "needs data.eval")
    for key, sets in (("data.train", recipe.data.train), ("data.eval", recipe.data.eval)):
        if any(entry.weight is not None for entry in sets):
            raise BadKey(key, "`weight` is not supported: listed files are read as one data set")


def _check_encoder(name: str, encoder: Encoder) -> None:
    key = key_of(name)
    if name == LLM or not re.fullmatch(r"[A-Za-z][\w-]*", name):
        raise BadKey(f"encoders.{name}", "an encoder's name is a word of letters, digits, - and _, other than llm")
    modality = encoder.modality or name
    if modality == "audio":
        raise BadKey(f"{key}.modality", "audio encoders are not supported; only image is")
    if modality != "image":
        raise BadKey(f"{key}.modality", f"is required, since the name {name!r} is no modality; set it to image")
    for size in ("cp", "pp", "ep"):
        if getattr(encoder.layout, size) != 1:
            raise BadKey(f"{key}.layout.{size}", "is for the LLM; an encoder takes dp, replicate and tp")
    if encoder.layout.tp_plan != "all":
        raise BadKey(f"{key}.layout.tp_plan", "is for the LLM")
    if encoder.layout.stages is not None:
        raise BadKey(f"{key}.layout.stages", "is for the LLM; an encoder has no pipeline")
    if encoder.prefetch and encoder.train != "frozen":
        raise BadKey(
            f"{key}.prefetch",
            "needs a frozen encoder: features encoded ahead would come from weights that an update has since "
            f"changed. Set it to 0, or set {key}.train to frozen",
        )


def idle_settings(recipe: Recipe) -> Iterator[str]:
    """Warnings about settings that have nothing to act on."""
    for name, module in recipe.modules().items():
        key = key_of(name)
        if module.train == "frozen" and module.lr is not None:
            yield f"{key}.lr has no effect: {key}.train is frozen"
        if module.layout.tp_plan != "all" and module.layout.tp == 1:
            yield f"{key}.layout.tp_plan has no effect: {key}.layout.tp is 1"
        if module.train != "lora" and module.lora != Lora():
            yield f"{key}.lora has no effect: {key}.train is {module.train}"
        if isinstance(module, Encoder) and module.train == "frozen" and module.recompute != "none":
            yield f"{key}.recompute has no effect: a frozen encoder keeps no activations"
        if isinstance(module, Encoder) and module.projector.train == "frozen" and module.projector.lr is not None:
            yield f"{key}.projector.lr has no effect: {key}.projector.train is frozen"

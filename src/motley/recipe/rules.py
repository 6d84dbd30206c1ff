"""Checks that involve several keys, but neither a model nor the number of ranks."""

import json
import re
from collections.abc import Iterator
from typing import Any

from motley.errors import either
from motley.recipe.columns import COLUMNS, JOINABLE, KNOWN, joined_columns
from motley.recipe.parse import BadKey
from motley.recipe.schema import (
    EXCLUSIVE_PAIRS,
    LLM,
    Columns,
    DataSet,
    Encoder,
    Layout,
    Lora,
    Recipe,
    Train,
    key_of,
    modality_of,
)

MODALITY_SETTINGS = {"image": ("image_size", "min_tokens", "max_tokens", "fps", "max_frames"), "audio": ("window",)}


def check(recipe: Recipe) -> None:
    """Raises `BadKey` for the first rule that the recipe breaks."""
    if recipe.llm.model is None:
        raise BadKey("llm.model", "is required: a hub name or a folder")
    if not recipe.data.train:
        raise BadKey("data.train", "names no file")
    for name, encoder in recipe.encoders.items():
        _check_encoder(name, encoder)
        if "experts" in (encoder.lora.targets or ()):
            raise BadKey(f"{key_of(name)}.lora.targets", "`experts` is for the LLM alone; name attention or mlp")
    for name, module in recipe.modules().items():
        _check_lora(f"{key_of(name)}.lora", module.lora)
    _check_memory_settings(recipe)
    if recipe.llm.layout.interleave > 1 and recipe.llm.layout.pp == 1:
        raise BadKey("llm.layout.interleave", "needs a pipeline; set llm.layout.pp to 2 or more, or leave it out")
    for first, second in EXCLUSIVE_PAIRS:
        if getattr(recipe.train, first) is not None and getattr(recipe.train, second) is not None:
            raise BadKey(f"train.{second}", f"cannot be set together with train.{first}; keep one")
    if recipe.train.warmup > 1 and not float(recipe.train.warmup).is_integer():
        raise BadKey("train.warmup", "is a share of the run below 1, or a whole number of steps")
    if recipe.data.max_bad_share > 1:
        raise BadKey("data.max_bad_share", f"is a share from 0 to 1, got {recipe.data.max_bad_share}")
    if recipe.train.eval_every and not recipe.data.eval:
        raise BadKey("train.eval_every", "needs data.eval")
    if recipe.train.patience and not recipe.train.eval_every:
        raise BadKey("train.patience", "counts evaluations, so it needs data.eval and train.eval_every")
    _check_columns("data.columns", recipe.data.columns)
    _check_encoding("data.encoding", recipe.data.encoding)
    _check_template_args(recipe.data.template_args)
    _check_data_sets("data.train", recipe.data.train)
    _check_data_sets("data.eval", recipe.data.eval_sets)


def _check_memory_settings(recipe: Recipe) -> None:
    llm = recipe.llm
    if llm.quantize != "none" and llm.train == "full":
        raise BadKey("llm.quantize", "is for frozen weights, but llm.train is full; set that to lora or frozen")
    if llm.quantize != "none" and recipe.train.precision == "fp8":
        raise BadKey("llm.quantize", "cannot be set together with train.precision fp8; keep one")
    if llm.offload and llm.recompute == "none":
        raise BadKey("llm.offload", "is for recomputed layers, but llm.recompute is none; set that to blocks")


def _check_lora(key: str, lora: Lora) -> None:
    if lora.targets == ():
        raise BadKey(f"{key}.targets", "chooses no layer; name attention, mlp or experts, or leave it out")


def _check_data_sets(key: str, data_sets: tuple[DataSet, ...]) -> None:
    weights = [entry.weight for entry in data_sets if entry.weight is not None]
    if weights and key == "data.eval":
        raise BadKey(key, "takes no `weight`: every held-out sample is scored once")
    if weights and (len(weights) < len(data_sets) or not any(weights)):
        raise BadKey(key, "give every data set a `weight`, and one above 0; or none, to read them as one")
    for entry in data_sets:
        _check_columns(f"{key}.columns", entry.columns or {})
        _check_encoding(f"{key}.encoding", entry.encoding)
        for name in ("subset", "split", "revision"):
            if getattr(entry, name) and not entry.on_hub:
                raise BadKey(f"{key}.{name}", f"is for data sets on the hub, but {entry.path} is a path")


def _check_columns(key: str, columns: Columns) -> None:
    for ours, theirs in columns.items():
        if ours not in KNOWN:
            hint = f"write {theirs}: {ours}" if theirs in KNOWN else f"Motley's are {', '.join(COLUMNS)}"
            raise BadKey(f"{key}.{ours}", f"Motley's name for a column comes first, then the file's; {hint}")
        if joined_columns(theirs or "") and not any(ours in COLUMNS[meaning] for meaning in JOINABLE):
            raise BadKey(f"{key}.{ours}", f"takes one column; only {either(JOINABLE)} can join several")


def _check_encoding(key: str, encoding: str | None) -> None:
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise BadKey(key, f"{encoding!r} is no text encoding; common ones are cp1252, gb18030 and shift_jis") from None


def _check_template_args(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if not name.isidentifier() or name in ("messages", "tools", "add_generation_prompt"):
            raise BadKey(f"data.template_args.{name}", "is no switch of a template")
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise BadKey(f"data.template_args.{name}", f"put {value} in quotes") from None


def _check_encoder(name: str, encoder: Encoder) -> None:
    key = key_of(name)
    if name == LLM or not re.fullmatch(r"[A-Za-z][\w-]*", name):
        raise BadKey(f"encoders.{name}", "an encoder's name is a word of letters, digits, - and _, other than llm")
    modality = modality_of(name, encoder)
    if modality not in MODALITY_SETTINGS:
        raise BadKey(
            f"{key}.modality", f"is required, since the name {name!r} is no modality; set it to image or audio"
        )
    for other, settings in MODALITY_SETTINGS.items():
        for setting in settings:
            if other != modality and getattr(encoder, setting) is not None:
                raise BadKey(f"{key}.{setting}", f"is for {other} encoders")
    if encoder.min_tokens and encoder.max_tokens and encoder.min_tokens > encoder.max_tokens:
        raise BadKey(f"{key}.min_tokens", f"is above max_tokens, {encoder.max_tokens}")
    _check_encoder_layout(f"{key}.layout", encoder.layout)
    if encoder.prefetch and encoder.train != "frozen":
        raise BadKey(
            f"{key}.prefetch",
            "needs a frozen encoder: features encoded ahead would come from weights that an update has since "
            f"changed. Set it to 0, or set {key}.train to frozen",
        )
    if encoder.cache and encoder.train != "frozen":
        raise BadKey(
            f"{key}.cache",
            f"needs a frozen encoder, but {key}.train is {encoder.train}: each update would outdate the stored "
            f"features. Leave it out, or set {key}.train to frozen",
        )


def _check_encoder_layout(key: str, layout: Layout) -> None:
    for size in ("cp", "pp", "interleave", "ep"):
        if getattr(layout, size) != 1:
            raise BadKey(f"{key}.{size}", "is for the LLM; an encoder takes dp, replicate and tp")
    if layout.tp_plan != "all":
        raise BadKey(f"{key}.tp_plan", "is for the LLM")
    if layout.stages is not None:
        raise BadKey(f"{key}.stages", "is for the LLM; an encoder has no pipeline")


def idle_settings(recipe: Recipe) -> Iterator[str]:
    """Warnings about settings that have nothing to act on."""
    last_step = recipe.train.steps
    too_late = [step for step in recipe.train.trace_steps or () if last_step and step > last_step]
    if too_late:
        yield f"train.trace_steps: {too_late[0]} has no effect: the run ends at step {last_step}"
    if recipe.data.eval_seed is not None and recipe.data.eval_share is None:
        yield "data.eval_seed has no effect: data.eval is no share of data.train"
    if recipe.train.optimizer != "muon" and recipe.train.momentum != Train().momentum:
        yield f"train.momentum has no effect: train.optimizer is {recipe.train.optimizer}, which reads train.betas"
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

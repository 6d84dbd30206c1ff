"""Which settings decide the result, and which only the speed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from motley.recipe.files import as_plain
from motley.recipe.schema import Layout, Recipe

HOW = {"layout", "recompute", "prefetch", "micro_tokens", "wave", "device", "share_gpus", "compile", "workers", "cache"}
BESIDE = {"output", "eval", "eval_every", "save_every", "tensorboard", "max_skips", "steps", "epochs", "on_bad_sample"}
BESIDE |= {"keep_checkpoints", "save_in_background", "timeout", "max_bad_share", "wandb", "trace_steps", "hardware"}
BESIDE |= {"save_minutes", "plugins"}


def result_changes(before: Recipe, after: Recipe) -> list[str]:
    """`train.lr: 0.001 → 0.01`, for each difference that changes what a step computes."""
    old, new = (dict(_leaves(as_plain(recipe))) for recipe in (before, after))
    keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return [f"{key}: {old.get(key, 'not set')} → {new.get(key, 'not set')}" for key in keys]


def _leaves(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if name not in HOW | BESIDE or prefix == "encoders.":
            yield from _leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def for_one_process(recipe: Recipe) -> Recipe:
    """The same result, without layouts, recomputation, prefetch or cached features."""
    plain: dict[str, Any] = {"layout": Layout(), "recompute": "none"}
    encoders = {name: replace(encoder, prefetch=0, cache=None, **plain) for name, encoder in recipe.encoders.items()}
    return replace(recipe, encoders=encoders, llm=replace(recipe.llm, **plain), open_keys=())

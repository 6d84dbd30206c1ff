"""Which edits of a recipe change the result. Each field of the schema says so itself."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from motley.recipe.schema import Layout, Recipe
from motley.recipe.sections import Section, dotted


def result_changes(before: Recipe, after: Recipe) -> list[str]:
    """`train.lr: 0.001 → 0.01`, for each difference that changes what a step computes."""
    old = _deciding_keys(before)
    new = _deciding_keys(after)
    changed = [key for key in old | new if key not in old or key not in new or old[key] != new[key]]
    return [f"{key}: {old.get(key, 'not set')} → {new.get(key, 'not set')}" for key in changed]


def _deciding_keys(recipe: Recipe) -> dict[str, Any]:
    deciding = dict(_by_dotted_key(deciding_values(recipe)))
    if recipe.data.eval_share:  # unlike held-out files, a share takes samples away from training
        deciding["data.eval"] = recipe.data.eval_share
    return deciding


def deciding_values(value: Any) -> Any:
    """Plain values, without the fields that are unset or leave the result alone."""
    if isinstance(value, Section):
        deciding = {m.name: getattr(value, m.name) for m in fields(value) if m.metadata["changes_result"]}
        return {name: deciding_values(entry) for name, entry in deciding.items() if entry is not None}
    if isinstance(value, dict):
        return {name: deciding_values(entry) for name, entry in value.items()}
    if isinstance(value, tuple):
        return [deciding_values(entry) for entry in value]
    return value


def _by_dotted_key(values: dict[str, Any], parent: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _by_dotted_key(value, dotted(parent, name))
        else:
            yield dotted(parent, name), value


def for_one_process(recipe: Recipe) -> Recipe:
    """A recipe with the same result, but without layouts, recomputation, offloading, prefetch or cached features."""
    plain: dict[str, Any] = {"layout": Layout(), "recompute": "none"}
    encoders = {name: replace(encoder, prefetch=0, cache=None, **plain) for name, encoder in recipe.encoders.items()}
    llm = replace(recipe.llm, offload=False, **plain)
    return replace(recipe, encoders=encoders, llm=llm, open_keys=())

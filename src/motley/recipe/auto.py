"""`layout: auto`, which leaves to the planner whatever the recipe does not say about speed."""

from collections.abc import Iterable, Mapping
from typing import Any

from motley.recipe.parse import BadKey
from motley.recipe.schema import LLM, key_of

AUTO = "auto"


def encoder_keys(name: str) -> tuple[str, ...]:
    return tuple(f"{key_of(name)}.{setting}" for setting in ("layout", "recompute", "prefetch"))


def plannable_keys(encoders: Iterable[str]) -> tuple[str, ...]:
    keys = [key for name in encoders for key in encoder_keys(name)]
    return (*keys, f"{LLM}.layout", f"{LLM}.recompute", "train.micro_tokens", "train.wave")


def take_auto(values: dict[str, Any]) -> tuple[str, ...]:
    """Removes each `auto` from a recipe's plain values. If a layout was one, returns the keys that are now unset."""
    whole = values.pop("layout", None)
    if whole is not None and not _is_auto(whole):
        raise BadKey("layout", "can only be auto here; did you mean encoders.NAME.layout or llm.layout?")
    encoders = values.get("encoders")
    sections = {key: _section(values, key) for key in plannable_keys(encoders if isinstance(encoders, Mapping) else ())}
    written = {key: section.get(key.rpartition(".")[2]) for key, section in sections.items()}
    if whole is None and not any(_is_auto(value) for key, value in written.items() if key.endswith(".layout")):
        return ()
    open_keys = tuple(key for key, value in written.items() if value is None or _is_auto(value))
    for key in open_keys:
        sections[key].pop(key.rpartition(".")[2], None)
    return open_keys


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == AUTO


def _section(values: Any, key: str) -> dict[str, Any]:
    """The one that holds this key. What is no mapping is left for the parser to refuse."""
    for name in key.split(".")[:-1]:
        values = values.get(name) if isinstance(values, dict) else None
    return values if isinstance(values, dict) else {}

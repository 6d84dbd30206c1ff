"""`layout: auto`, which leaves to the planner whatever the recipe does not say about speed."""

from collections.abc import Iterable, Mapping
from typing import Any

from motley.recipe.parse import BadKey
from motley.recipe.schema import LLM, Encoder, Llm, Train, key_of
from motley.recipe.sections import AUTO, Section

# The settings that the planner can choose, by section.
PLANNABLE: dict[type[Section], tuple[str, ...]] = {
    Encoder: ("layout", "recompute", "prefetch"),
    Llm: ("layout", "recompute"),
    Train: ("micro_tokens", "wave"),
}


def encoder_keys(name: str) -> tuple[str, ...]:
    """The dotted keys that the planner can choose for this encoder."""
    return tuple(f"{key_of(name)}.{setting}" for setting in PLANNABLE[Encoder])


def plannable_keys(encoders: Iterable[str]) -> tuple[str, ...]:
    """All dotted keys that the planner can choose in a recipe with these encoders."""
    keys = [key for name in encoders for key in encoder_keys(name)]
    keys += [f"{LLM}.{setting}" for setting in PLANNABLE[Llm]]
    keys += [f"train.{setting}" for setting in PLANNABLE[Train]]
    return tuple(keys)


def take_auto(values: dict[str, Any]) -> tuple[str, ...]:
    """If any layout is `auto`, removes each `auto` from a recipe's plain values, and returns the keys left open."""
    top_level = values.pop("layout", None)
    if top_level is not None and not _is_auto(top_level):
        raise BadKey("layout", "can only be auto here; did you mean encoders.NAME.layout or llm.layout?")
    encoders = values.get("encoders")
    keys = plannable_keys(encoders if isinstance(encoders, Mapping) else ())
    written = {key: section_of(values, key).get(_last_name(key)) for key in keys}
    layouts = [top_level, *(written[key] for key in keys if _last_name(key) == "layout")]
    if not any(map(_is_auto, layouts)):
        return ()
    open_keys = tuple(key for key, value in written.items() if value is None or _is_auto(value))
    for key in open_keys:
        section_of(values, key).pop(_last_name(key), None)
    return open_keys


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == AUTO


def _last_name(key: str) -> str:
    return key.rpartition(".")[2]


def section_of(values: Any, key: str) -> dict[str, Any]:
    """The mapping that holds this dotted key. A section that is no mapping is left for the parser to refuse."""
    for name in key.split(".")[:-1]:
        values = values.get(name) if isinstance(values, dict) else None
    return values if isinstance(values, dict) else {}

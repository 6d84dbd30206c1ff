"""Loading and saving recipes, and overrides from the command line."""

import copy
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml

from motley import durable
from motley.errors import MotleyError
from motley.paths import local_path
from motley.recipe import rules
from motley.recipe.auto import take_auto
from motley.recipe.memory import drop_unset, with_unset_keys
from motley.recipe.parse import BadKey, parse
from motley.recipe.ranks import format_ranks
from motley.recipe.schema import EXCLUSIVE_PAIRS, Recipe
from motley.recipe.sections import AUTO, KIND, is_tagged
from motley.recipe.yaml_text import read_mapping, read_value

RecipeLike = Recipe | Mapping[str, Any] | str | os.PathLike[str]


def load(recipe: RecipeLike, overrides: Iterable[str] = ()) -> Recipe:
    """Returns a checked recipe with absolute paths, from a YAML file, a dictionary or a `Recipe`.

    Paths in a file are relative to it. All others, also those in overrides, are relative to the working directory.
    """
    file = None
    if isinstance(recipe, Recipe):
        values = as_plain(recipe)
    elif isinstance(recipe, Mapping):
        values = copy.deepcopy(dict(recipe))
    else:
        file = local_path("RECIPE", recipe)
        values = read_mapping(file, "recipe", "`motley init` writes one")
    overridden = [_apply_override(values, text) for text in overrides]

    def is_from_file(key: str) -> bool:
        return not any(_overlap(key, other) for other in overridden)

    def folder_of(key: str) -> Path:
        return file.absolute().parent if file and is_from_file(key) else Path.cwd()

    try:
        open_keys = take_auto(values)
        parsed = with_unset_keys(replace(parse(Recipe, values, folder_of), open_keys=open_keys), values)
        rules.check(parsed)
    except BadKey as error:
        raise MotleyError(f"{file}: {error}" if file and is_from_file(error.key) else str(error)) from None
    return parsed


def save(recipe: Recipe, file: Path) -> None:
    durable.replace(file, yaml.safe_dump(as_plain(recipe), sort_keys=False, allow_unicode=True))


def as_plain(recipe: Recipe) -> dict[str, Any]:
    """The dictionary that `load` turns back into this recipe."""
    values = asdict(recipe, dict_factory=_plain_section)
    drop_unset(values, values.pop("unset_keys"))
    for key in values.pop("open_keys"):
        put_value(values, key, AUTO)
    if recipe.open_keys:
        values["layout"] = AUTO
    return values


def _plain_section(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    plain = {name: list(value) if isinstance(value, tuple) else value for name, value in pairs if value is not None}
    if len(plain.get("ranks", ())) > 1:  # a single rank stays a list, since a bare number is refused
        plain["ranks"] = format_ranks(plain["ranks"])
    return plain


def with_settings(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    """The recipe with these values, by their dotted keys, and with nothing left to `layout: auto`."""
    values = as_plain(replace(recipe, open_keys=()))
    for key, value in settings.items():
        put_value(values, key, value)
    return load(values)


def with_defaults(recipe: Recipe, defaults: Mapping[str, Any]) -> Recipe:
    """The recipe with these values, by their dotted keys, wherever it sets none."""
    if not defaults:
        return recipe
    values = as_plain(recipe)
    for key, value in defaults.items():
        if attrgetter(key)(recipe) is None:
            put_value(values, key, value)
    return load(values)


def inline(value: Any) -> str:
    """A value in YAML, on one line."""
    in_brackets = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=10**6)
    return in_brackets.strip()[1:-1]


def as_lines(settings: Mapping[str, Any]) -> str:
    """Values by their dotted keys, as they would stand in a file."""
    lines = []
    previous_parents: list[str] = []
    for key, value in settings.items():
        *parents, name = key.split(".")
        for depth, parent in enumerate(parents):
            if parents[: depth + 1] != previous_parents[: depth + 1]:
                lines.append(f"{'  ' * depth}{inline(parent)}:")
        lines.append(f"{'  ' * len(parents)}{name}: {inline(value)}")
        previous_parents = parents
    return "\n".join(lines)


def put_value(values: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key in a recipe's plain values. A key such as `train.steps` unsets its alternative."""
    *parents, name = key.split(".")
    section = values
    for depth, parent in enumerate(parents, 1):
        child = section.get(parent)
        if not isinstance(child, Mapping | None):
            if not is_tagged(Recipe, ".".join(parents[:depth])):
                raise MotleyError(f"{key}: {parent} holds a value, not further keys")
            child = {KIND: child}
        section[parent] = dict(child or {})  # a copy, since YAML's anchors share sections
        section = section[parent]
    for pair in EXCLUSIVE_PAIRS:
        if parents == ["train"] and name in pair and value is not None:
            section.update(dict.fromkeys(pair))
    section[name] = value


def _apply_override(values: dict[str, Any], text: str) -> str:
    """Applies `key.path=value`, and returns the key."""
    key, equals, written = (piece.strip() for piece in text.partition("="))
    if not equals or not key:
        raise MotleyError(f"{text!r}: an override is written key.path=value, as in train.lr=1e-4")
    put_value(values, key, read_value(written))
    return key


def _overlap(key: str, other: str) -> bool:
    """Whether two dotted keys are the same, or one lies within the other."""
    return f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.")

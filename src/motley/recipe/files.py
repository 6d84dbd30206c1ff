"""Recipes on disk, and overrides from the command line."""

import copy
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from motley import durable
from motley.errors import MotleyError
from motley.paths import local_path
from motley.recipe import rules
from motley.recipe.auto import AUTO, take_auto
from motley.recipe.parse import BadKey, Parser
from motley.recipe.ranks import format_ranks
from motley.recipe.schema import RIVALS, Recipe

RecipeLike = Recipe | Mapping[str, Any] | str | os.PathLike[str]
MAX_RECIPE_BYTES = 2**20
MAX_RECIPE_VALUES = 10**6  # once aliases are written out


def load(recipe: RecipeLike, overrides: Iterable[str] = ()) -> Recipe:
    """A checked recipe with absolute paths, from a YAML file, a dictionary or a `Recipe`.

    Paths in a file are relative to it; all others, those in overrides too, to the working directory.
    """
    if isinstance(recipe, Recipe | Mapping):
        file, values = None, as_plain(recipe) if isinstance(recipe, Recipe) else copy.deepcopy(dict(recipe))
    else:
        file = local_path("RECIPE", recipe)
        values = read_mapping(file, "recipe", "`motley init` writes one")
    overridden = [_override(values, text) for text in overrides]

    def from_file(key: str) -> bool:
        return not any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in overridden)

    try:
        open_keys = take_auto(values)
        parser = Parser(lambda key: file.absolute().parent if file and from_file(key) else Path.cwd())
        parsed: Recipe = replace(parser.value(Recipe, values, ""), open_keys=open_keys)
        rules.check(parsed)
    except BadKey as error:
        raise MotleyError(f"{file}: {error}" if file and from_file(error.key) else str(error)) from None
    return parsed


def as_plain(recipe: Recipe) -> dict[str, Any]:
    """The dictionary that `load` turns back into this recipe."""

    def section(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        plain = {key: list(value) if isinstance(value, tuple) else value for key, value in pairs if value is not None}
        if len(plain.get("ranks", ())) > 1:
            plain["ranks"] = format_ranks(plain["ranks"])
        return plain

    values = asdict(recipe, dict_factory=section)
    for key in values.pop("open_keys"):
        put_value(values, key, AUTO)
    return values | {"layout": AUTO} if recipe.open_keys else values


def with_settings(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    """With these values, by their dotted keys, and with nothing left to `layout: auto`."""
    values = as_plain(replace(recipe, open_keys=()))
    for key, value in settings.items():
        put_value(values, key, value)
    return load(values)


def with_defaults(recipe: Recipe, defaults: Mapping[str, Any]) -> Recipe:
    """With these values, by their dotted keys, wherever the recipe sets none."""
    values = as_plain(recipe)
    for key, value in defaults.items():
        if reduce(getattr, key.split("."), recipe) is None:
            put_value(values, key, value)
    return load(values) if defaults else recipe


def inline(value: Any) -> str:
    """In YAML, on one line."""
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=10**6).strip()[1:-1]


def as_lines(settings: Mapping[str, Any]) -> str:
    """Values by their dotted keys, as they would stand in a file."""
    lines, before = [], list[str]()
    for key, value in settings.items():
        *parents, last = key.split(".")
        new = (depth for depth in range(len(parents)) if parents[: depth + 1] != before[: depth + 1])
        lines += [f"{'  ' * depth}{inline(parents[depth])}:" for depth in new]
        lines.append(f"{'  ' * len(parents)}{last}: {inline(value)}")
        before = parents
    return "\n".join(lines)


def save(recipe: Recipe, file: Path) -> None:
    durable.replace(file, yaml.safe_dump(as_plain(recipe), sort_keys=False, allow_unicode=True))


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last, and aliases that expand without bound."""

    def construct_document(self, node: yaml.Node) -> Any:
        _expanded_size(node, {})
        return super().construct_document(node)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"the key {key.value} is repeated", problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def _expanded_size(node: yaml.Node, sizes: dict[yaml.Node, float]) -> float:
    """How many values a node holds once its aliases are written out. `sizes` remembers the nodes seen so far."""
    if isinstance(node, yaml.ScalarNode):
        return 1
    if node not in sizes:
        sizes[node] = math.inf  # for an alias that stands inside its own anchor
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        sizes[node] = 1 + sum(_expanded_size(child, sizes) for child in children)
    if sizes[node] > MAX_RECIPE_VALUES:
        problem = f"its aliases expand to more than {MAX_RECIPE_VALUES:,} values"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
    return sizes[node]


def read_mapping(file: Path, noun: str, cure: str) -> dict[str, Any]:
    """`cure` is for a file that is not there."""
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_RECIPE_BYTES + 1)
        if len(content) > MAX_RECIPE_BYTES:
            raise MotleyError(f"{file}: over 1 MiB, which is too large for a {noun}")
        values = yaml.load(content, _Loader)
    except FileNotFoundError:
        raise MotleyError(f"{file}: no such {noun}; {cure}") from None
    except OSError as error:
        raise MotleyError(f"{file}: cannot read the {noun}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        lines = content.decode(errors="replace").splitlines()
        odd = next((at for at, line in enumerate(lines, 1) if re.match(r"[^:#]*:?\xa0", line)), None)
        hint = f"; line {odd} has a no-break space where a plain one belongs" if odd else ""
        raise MotleyError(f"{file}{place}: invalid YAML: {error.problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise MotleyError(f"{file}, byte {error.position}: {error.reason}; save the {noun} as UTF-8") from None
    except (RecursionError, ValueError) as error:
        raise MotleyError(f"{file}: invalid YAML: {error}") from None
    if not isinstance(values, dict):
        raise MotleyError(f"{file}: a {noun} is `key: value` pairs; {cure}")
    return values


def _override(values: dict[str, Any], text: str) -> str:
    """Apply `key.path=value`, and return the key."""
    key, equals, written = (piece.strip() for piece in text.partition("="))
    if not equals or not key:
        raise MotleyError(f"{text!r}: an override is written key.path=value, as in train.lr=1e-4")
    try:
        value = yaml.load(written, _Loader)
    except (yaml.YAMLError, ValueError):
        value = written  # such as a glob that starts with *
    put_value(values, key, value)
    return key


def put_value(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    section = values
    for parent in parents:
        if not isinstance(section.get(parent), Mapping | None):
            raise MotleyError(f"{key}: {parent} holds a value, not further keys")
        section[parent] = section = dict(section.get(parent) or {})  # a copy, as YAML's anchors share sections
    for pair in RIVALS:
        if parents == ["train"] and last in pair and value is not None:
            section.update(dict.fromkeys(pair))
    section[last] = value

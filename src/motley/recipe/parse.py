"""Plain values from YAML, turned into the schema's dataclasses."""

import glob
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from motley.errors import MotleyError, either, nearest
from motley.paths import is_url, url_refusal
from motley.recipe.ranks import parse_ranks
from motley.recipe.schema import PRESETS, Bounds, DataSet, Recipe, Spelling

TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DATA_FILE = r"data/|.*\.(ndjson|jsonl?|[ct]sv|txt|parquet|arrow|tar|t?gz|bz2|xz)$"
_HUB_DATA = re.compile(rf"(?!{_DATA_FILE})\w[\w.-]*/[\w.-]+", re.I)  # owner/name, unless it looks like a mistyped path


class BadKey(MotleyError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)
        self.key = key


class Parser:
    """`folder_of` says what a key's relative path is relative to."""

    def __init__(self, folder_of: Callable[[str], Path]) -> None:
        self.folder_of = folder_of

    def value(self, kind: Any, value: Any, key: str) -> Any:
        origin, args = get_origin(kind), get_args(kind)
        if origin in (Union, UnionType):
            return None if value in (None, "auto") else self.value(without_none(kind), value, key)
        if origin is Annotated:
            return self._annotated(args[0], args[1], value, key)
        if origin is Literal:
            return _choice(args, value, key)
        if origin is tuple:
            return self._sequence(args, value, key)
        if origin is dict:
            entries = _mapping(value, key).items()
            return {str(name): self.value(args[1], entry, f"{key}.{name}") for name, entry in entries}
        if is_dataclass(kind):
            return self._section(kind, {"path": value} if kind is DataSet and not _nested(value) else value, key)
        return value if kind is Any else _scalar(kind, value, key)

    def _section(self, kind: Any, value: Any, key: str) -> Any:
        hints, given = written_keys(kind), _mapping(value, key)
        for name in given:
            if name not in hints:
                raise BadKey(_join(key, name), f"unknown key; {_suggestion(str(name), key, list(hints))}")
        values = {}
        for member in (member for member in fields(kind) if member.name in hints):
            hint, entry = hints[member.name], given.get(member.name)
            required = member.default is MISSING and member.default_factory is MISSING
            if entry is None and isinstance(member.default, str):
                entry = member.default  # a default path is relative to the recipe too
            if entry is not None or (required and is_dataclass(hint)):
                values[member.name] = self.value(hint, entry, _join(key, member.name))
            elif required:
                raise BadKey(_join(key, member.name), "is required")
        return kind(**values)

    def _sequence(self, kinds: tuple[Any, ...], value: Any, key: str) -> tuple[Any, ...]:
        entries = value if isinstance(value, list | tuple) else [value]
        if kinds[-1] is Ellipsis:
            kinds = kinds[:1] * len(entries)
        if len(kinds) != len(entries):
            raise BadKey(key, f"expected a list of {len(kinds)} values, got {value!r}")
        return tuple(self.value(kind, entry, key) for kind, entry in zip(kinds, entries, strict=True))

    def _annotated(self, kind: Any, rule: Bounds | Spelling, value: Any, key: str) -> Any:
        if rule is Spelling.RANKS:
            try:
                return parse_ranks(value)
            except ValueError as error:
                raise BadKey(key, str(error)) from None
        value = self.value(kind, value, key)
        if isinstance(rule, Bounds):
            if value < rule.least or (rule.below is not None and value >= rule.below):
                below = "" if rule.below is None else f" and below {rule.below}"
                raise BadKey(key, f"must be at least {rule.least}{below}, got {value}")
            return value
        if is_url(value):
            raise BadKey(key, url_refusal(value))
        if rule is Spelling.HARDWARE and value.lower() in PRESETS:
            return value.lower()
        if rule is Spelling.PLUGIN and not value.endswith(".py"):
            return value
        folder, written = self.folder_of(key), os.path.expanduser(value)
        path = os.path.abspath(folder / written)
        if rule is Spelling.PATTERN and glob.has_magic(written) and not os.path.exists(path):
            return os.path.abspath(os.path.join(glob.escape(str(folder)), written))
        if rule is Spelling.PATTERN and _HUB_DATA.fullmatch(value) and not (folder / value).parent.exists():
            return value
        is_hub_name = rule is Spelling.MODEL and not os.path.exists(path) and not value.startswith((".", "~", "/"))
        return value if is_hub_name else path


def _scalar(kind: type, value: Any, key: str) -> Any:
    if kind is bool:
        if str(value).lower() not in TRUTH:
            raise BadKey(key, f"expected true or false, got {value!r}")
        return TRUTH[str(value).lower()]
    if kind is str:
        if _nested(value) or isinstance(value, bool) or value is None or not str(value).strip():
            raise BadKey(key, f"expected text, got {value!r}")
        return str(value)
    try:
        number = float(str(value))  # YAML leaves 1e-4 a string
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise BadKey(key, f"expected {'a whole number' if kind is int else 'a number'}, got {value!r}")
    return value if type(value) is kind else kind(number)


def _choice(choices: tuple[Any, ...], value: Any, key: str) -> Any:
    for choice in choices:
        if str(value).strip().lower() == str(choice):
            return choice
    raise BadKey(key, f"must be {either(choices)}, got {value!r}")


def _nested(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)


def _mapping(value: Any, key: str) -> Mapping[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise BadKey(key, f"expected `key: value` pairs, got {str(value)[:60]!r}")
    return value or {}


def _join(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def without_none(kind: Any) -> Any:
    return next(option for option in get_args(kind) if option is not NoneType)


def _suggestion(name: str, key: str, siblings: list[str]) -> str:
    if elsewhere := [known for known in known_keys() if known.endswith(f".{name}")]:
        return f"did you mean {either(elsewhere)}?"
    if close := nearest(name, siblings):
        return f"did you mean {_join(key, close)}?"
    return f"the keys here are {', '.join(siblings)}"


def written_keys(kind: Any) -> dict[str, Any]:
    """The fields of a section that a file can set, with their types."""
    hints = get_type_hints(kind, include_extras=True)
    return {member.name: hints[member.name] for member in fields(kind) if "derived" not in member.metadata}


def known_keys(kind: Any = Recipe, key: str = "") -> Iterator[str]:
    """Every key of the schema, with `NAME` for an encoder's name."""
    for name, hint in written_keys(kind).items():
        place = _join(key, name)
        if get_origin(hint) is dict and is_dataclass(get_args(hint)[1]):
            hint, place = get_args(hint)[1], f"{place}.NAME"
        yield from known_keys(hint, place) if is_dataclass(hint) else [place]

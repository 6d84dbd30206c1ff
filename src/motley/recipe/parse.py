"""Turns plain values from YAML into a section: pydantic validates them, and then their paths are made absolute."""

import glob
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from motley.errors import MotleyError, either, nearest
from motley.recipe.schema import PRESETS
from motley.recipe.sections import Section, UnknownKey, dotted, known_keys, validator_of
from motley.recipe.values import PathKind, WrittenPath

AnySection = TypeVar("AnySection", bound=Section)
FolderOf = Callable[[str], Path]  # from a dotted key to the folder that its path is relative to
_DATA_FILE = r"data/|.*\.(ndjson|jsonl?|[ct]sv|txt|parquet|arrow|tar|t?gz|bz2|xz)$"
_HUB_DATA = re.compile(rf"(?!{_DATA_FILE})\w[\w.-]*/[\w.-]+", re.I)  # owner/name, unless it looks like a mistyped path


class BadKey(MotleyError):
    """A mistake at a dotted key. The caller adds the file's name, if that key came from the file."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)
        self.key = key


def parse(section: type[AnySection], values: Any, folder_of: FolderOf) -> AnySection:
    """Raises `BadKey` for the first mistake."""
    try:
        parsed = validator_of(section).validate_python(values)
    except ValidationError as errors:
        raise _bad_key(errors.errors()[0], section) from None
    return _with_resolved_paths(parsed, "", folder_of)


def _bad_key(error: ErrorDetails, root: type[Section]) -> BadKey:
    key = ".".join(step for step in error["loc"] if isinstance(step, str))  # without positions in lists
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKey):
        return BadKey(dotted(key, cause.name), f"unknown key; {_suggestion(cause, key, root)}")
    if error["type"] == "missing":
        return BadKey(key, "is required")
    return BadKey(key, str(cause or error["msg"]))


def _suggestion(unknown: UnknownKey, parent: str, root: type[Section]) -> str:
    """Offers keys of the same name in other sections, or else a similar key in this one, or else all of its keys."""
    written = dotted(parent, unknown.name)  # it is a known key if another kind of a tagged union has it
    elsewhere = [key for key in known_keys(root) if key.endswith(f".{unknown.name}") and key != written]
    if elsewhere:
        return f"did you mean {either(elsewhere)}?"
    if similar := nearest(unknown.name, unknown.siblings):
        return f"did you mean {dotted(parent, similar)}?"
    return f"the keys here are {', '.join(unknown.siblings)}"


def _with_resolved_paths(value: Any, key: str, folder_of: FolderOf) -> Any:
    if isinstance(value, WrittenPath):
        return _resolve(str(value), value.kind, folder_of(key))
    if isinstance(value, Section):
        members = {name: getattr(value, name) for name in value.settings()}
        return replace(value, **_with_resolved_paths(members, key, folder_of))
    if isinstance(value, dict):
        return {name: _with_resolved_paths(entry, dotted(key, name), folder_of) for name, entry in value.items()}
    if isinstance(value, tuple):
        return tuple(_with_resolved_paths(entry, key, folder_of) for entry in value)
    return value


def _resolve(text: str, kind: PathKind, folder: Path) -> str:
    """Returns an absolute path, or the name of a preset, a module, or something on the hub."""
    if kind is PathKind.HARDWARE and text.lower() in PRESETS:
        return text.lower()
    if kind is PathKind.PLUGIN and not text.endswith(".py"):
        return text
    expanded = os.path.expanduser(text)
    path = os.path.abspath(folder / expanded)
    if kind is PathKind.DATA and glob.has_magic(expanded) and not os.path.exists(path):
        return os.path.abspath(os.path.join(glob.escape(str(folder)), expanded))
    if kind is PathKind.DATA and _HUB_DATA.fullmatch(text) and not (folder / text).parent.exists():
        return text
    if kind is PathKind.MODEL and not os.path.exists(path) and not text.startswith((".", "~", "/")):
        return text
    return path

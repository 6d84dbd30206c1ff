"""The schema's keys for others to read: as a JSON Schema, and as the tables of `docs/recipe.md`."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from motley.recipe.auto import AUTO, plannable_keys
from motley.recipe.parse import without_none, written_keys
from motley.recipe.schema import Bounds, Data, DataSet, Encoder, Layout, Llm, Module, Recipe, Spelling, Train

Schema = dict[str, Any]
EXPONENT = {"type": "string", "pattern": r"^[-+]?[0-9_.]+[eE][-+]?[0-9]+$"}  # some YAML readers take 1e-4 for text
TYPES = {int: "integer", float: "number", bool: "boolean", str: "string"}
OPEN = {key.rpartition(".")[2] for key in plannable_keys(["any"])}  # may be `auto` though they have a default


def schema_text() -> str:
    schema = _section(Recipe)
    schema["properties"]["layout"] = {"const": AUTO, "description": "Leaves the layouts to the planner."}
    schema["properties"]["llm"]["required"] = ["model"]
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "A Motley recipe"}
    return json.dumps(head | schema, indent=1, ensure_ascii=False) + "\n"


def _section(kind: Any) -> Schema:
    hints, properties = written_keys(kind), {}
    members = [member for member in fields(kind) if member.name in hints]
    for member in members:
        own = _value(hints[member.name])
        if member.name in OPEN or member.default is None:
            own = {"anyOf": [own, {"enum": [AUTO, None]}]}
        if meaning := member.metadata.get("meaning"):
            own["description"] = re.sub(r"\[([^\]]+)\]\([^)]+\)", r"\1", meaning)
        properties[member.name] = own
    required = [own.name for own in members if own.default is MISSING and own.default_factory is MISSING]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _value(kind: Any) -> Schema:
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return _value(without_none(kind))
    if origin is Annotated:
        return {"type": ["string", "array"]} if args[1] is Spelling.RANKS else _bounded(args[0], args[1])
    if origin is Literal:
        return {"enum": list(args)}
    if origin is tuple:
        one = _value(args[0])
        if args[-1] is Ellipsis:
            return {"anyOf": [one, {"type": "array", "items": one}]}
        return {"type": "array", "items": one, "minItems": len(args), "maxItems": len(args)}
    if origin is dict:
        return {"type": "object", "additionalProperties": _section(args[1]) if is_dataclass(args[1]) else True}
    if kind is DataSet:
        return {"anyOf": [{"type": "string"}, _section(kind)]}
    return _section(kind) if is_dataclass(kind) else {"type": TYPES[kind]}


def _bounded(kind: type, rule: Bounds | Spelling) -> Schema:
    if not isinstance(rule, Bounds):
        return _value(kind)
    below = {} if rule.below is None else {"exclusiveMaximum": rule.below}
    return {"anyOf": [_value(kind) | {"minimum": rule.least} | below, EXPONENT]}


def tables_text() -> str:
    common = {member.name for member in fields(Module)}
    sections = {
        "The top level": _rows(Recipe, {"encoders", "llm", "data", "train"}),
        "Every module: `llm` and `encoders.NAME`": _rows(Module, {"layout"}),
        "`layout`": _rows(Layout),
        "The LLM only": _rows(Llm, common),
        "Encoders only": _rows(Encoder, common),
        "`data`": _rows(Data),
        "An entry of `data.train` or `data.eval`, as a mapping": _rows(DataSet),
        "`train`": _rows(Train),
    }
    header = "| Key | Default | Meaning |\n|---|---|---|\n"
    return "".join(f"\n## {title}\n\n{header}{''.join(rows)}" for title, rows in sections.items())


def _rows(kind: Any, without: Collection[str] = (), prefix: str = "") -> Iterator[str]:
    hints = written_keys(kind)
    for member in (member for member in fields(kind) if member.name in hints.keys() - without):
        if is_dataclass(hints[member.name]):
            yield from _rows(hints[member.name], prefix=f"{member.name}.")
        else:
            yield f"| `{prefix}{member.name}` | {_default(member)} | {member.metadata['meaning']} |\n"


def _default(member: Field[Any]) -> str:
    if member.metadata["shown"] or member.default in (None, MISSING, ()):
        return member.metadata["shown"] or ""
    if isinstance(member.default, str):
        return f"`{member.default}`"
    return f"{member.default:g}" if isinstance(member.default, float) else json.dumps(member.default)

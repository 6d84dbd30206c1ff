"""The schema for others to read: as a JSON Schema, and as the tables of `docs/recipe.md`."""

import json
from collections.abc import Collection, Iterator
from dataclasses import MISSING, Field
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from motley.recipe.auto import PLANNABLE
from motley.recipe.objectives import KINDS
from motley.recipe.schema import Data, DataSet, Encoder, Layout, Llm, Module, Recipe, Train
from motley.recipe.sections import AUTO, KIND, Section, kind_of, sections_in, validator_of

AUTO_OR_NULL = {"enum": [AUTO, None]}
TABLE_HEADER = "| Key | Default | Meaning | Free to edit |\n|---|---|---|---|\n"


class _RecipeJsonSchema(GenerateJsonSchema):
    """pydantic's JSON Schema, with `auto` beside `null`, and without titles and defaults."""

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return {"anyOf": [self.generate_inner(schema["schema"]), AUTO_OR_NULL]}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])  # an editor would offer a section's default with all of its keys

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_text() -> str:
    schema = validator_of(Recipe).json_schema(schema_generator=_RecipeJsonSchema)
    # What follows is no part of the types: `take_auto` reads it before they do, or `rules.check` after them.
    definitions = schema["$defs"]
    for section, names in PLANNABLE.items():
        properties = definitions[section.__name__]["properties"]
        for name in names:
            description = properties[name].pop("description")
            properties[name] = {"anyOf": [properties[name], AUTO_OR_NULL], "description": description}
    schema["properties"]["layout"] = {"const": AUTO, "description": "Leaves all modules' layouts to the planner."}
    schema["properties"]["objective"]["anyOf"] += _short_forms_of_a_plugin()
    definitions[Llm.__name__]["required"] = ["model"]
    head = {"$schema": GenerateJsonSchema.schema_dialect, "title": "A Motley recipe"}
    return json.dumps(head | schema | head, indent=1, ensure_ascii=False) + "\n"


def _short_forms_of_a_plugin() -> list[JsonSchemaValue]:
    """`NAME` and `{kind: NAME, KEY: VALUE}`. Only a plugin knows its names and their keys."""
    name = {"type": "string", "not": {"enum": list(KINDS)}}
    return [name, {"type": "object", "properties": {KIND: name}, "required": [KIND]}]


def tables_text() -> str:
    tables = {
        "The top level": _rows(Recipe, without={"encoders", "llm", "data", "train"}),
        "Every module: `llm` and `encoders.NAME`": _rows(Module, without={"layout"}),
        "`layout`": _rows(Layout, changes_result=Module.settings()["layout"].metadata["changes_result"]),
        "The LLM only": _rows(Llm, without=Module.settings()),
        "Encoders only": _rows(Encoder, without=Module.settings()),
        "`data`": _rows(Data),
        "An entry of `data.train` or `data.eval`, as a mapping": _rows(DataSet),
        "`train`": _rows(Train),
    }
    return "".join(f"\n## {title}\n\n{TABLE_HEADER}{''.join(rows)}" for title, rows in tables.items())


def _rows(
    section: type[Section], without: Collection[str] = (), prefix: str = "", changes_result: bool = True
) -> Iterator[str]:
    """A row for each key, also for those of nested sections. `changes_result` is that of the key above the section."""
    for name, member in section.settings().items():
        if name in without:
            continue
        key = prefix + name
        key_changes_result = changes_result and member.metadata["changes_result"]
        children = list(sections_in(member.type))
        if not children or kind_of(children[0]):
            label = f"`{key}: {member.default}`" if name == KIND else f"`{key}`"
            free_to_edit = "" if key_changes_result else "yes"
            yield f"| {label} | {_default(member)} | {member.metadata['meaning']} | {free_to_edit} |\n"
        for child in children:
            yield from _rows(child, prefix=f"{key}.", changes_result=key_changes_result)


def _default(member: Field[Any]) -> str:
    default = member.default
    if member.metadata["shown"]:
        return member.metadata["shown"]
    if default in (None, MISSING, ()) or member.name == KIND:
        return ""
    if isinstance(default, Section):
        return f"`{kind_of(type(default))}`"
    if isinstance(default, str):
        return f"`{default}`"
    return f"{default:g}" if isinstance(default, float) else json.dumps(default)

"""What a schema is made of: sections, their keys, and tagged unions of sections.

A section is a standard dataclass, which pydantic validates only when a file is parsed. So `dataclasses.replace`,
`asdict` and pickling work on it as usual.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import MISSING, Field, field, fields
from functools import cache, partial
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args, get_origin

from pydantic import ConfigDict, GetCoreSchemaHandler, GetPydanticSchema, PlainValidator, TypeAdapter, model_validator
from pydantic_core import CoreSchema

from motley.recipe.values import is_collection, read_choice, read_pairs

T = TypeVar("T")
AUTO = "auto"
KIND = "kind"  # the key that tells the sections of a tagged union apart
ANY_NAME = "NAME"  # in a dotted key, it stands for a name that the user chooses


def setting(meaning: str, default: Any = None, shown: str | None = None, *, changes_result: bool = True) -> Any:
    """Declares a key of a section.

    `meaning` is its help, in Markdown: what the key decides, and what each value does. It is also an editor's tooltip.
    `default` is `MISSING` for a required key, and `dict` for an empty mapping. `shown` describes a default that is
    worked out later. A run resumes without `--allow-changes` after an edit only if `changes_result` is false.
    """
    without_links = re.sub(r"\[([^\]]+)\]\([^)]+\)", r"\1", meaning)
    metadata = {"meaning": meaning, "description": without_links, "shown": shown, "changes_result": changes_result}
    if default is dict:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def derived(default: Any, compare: bool = True) -> Any:
    """Declares a field that Motley works out, and that no file can set."""
    return field(default=default, compare=compare, metadata={"derived": True, "changes_result": False})


class UnknownKey(ValueError):
    def __init__(self, name: str, siblings: list[str]) -> None:
        super().__init__("unknown key")
        self.name = name
        self.siblings = siblings


class Section:
    """The base of a dataclass that is read from `key: value` pairs."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    __pydantic_config__ = ConfigDict(extra="forbid")

    @classmethod
    def settings(cls) -> dict[str, Field[Any]]:
        """The fields that a file can set, by name."""
        return {member.name: member for member in fields(cls) if "derived" not in member.metadata}

    @model_validator(mode="before")
    @classmethod
    def _given_values(cls, value: Any) -> dict[str, Any]:
        """Leaves out the keys that ask for their default: with `null`, or with `auto` if it is worked out later."""
        written = read_pairs(value)
        settings = cls.settings()
        for name in written:
            if name not in settings:  # before all else, since a misspelt key is the likely cause of a missing one
                raise UnknownKey(name, list(settings))
        given: dict[str, Any] = {}
        for name, member in settings.items():
            entry = written.get(name)
            if entry is None and member.default is MISSING and _is_section(member.type):
                given[name] = {}  # so that the error names the key that it lacks
            elif entry is not None and not (member.default is None and entry == AUTO):
                given[name] = entry
        return given


# A section's validator is built at its first use, since that takes some milliseconds.
validator_of: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def kind_of(section: type[Section]) -> str | None:
    """The tag of a section that belongs to a tagged union."""
    member = section.settings().get(KIND)
    return str(member.default) if member else None


def _read_tagged(sections: dict[str | None, type[Section]], value: Any) -> Section:
    written = read_pairs(value) if is_collection(value) else {KIND: value}
    kinds = tuple(sections)
    kind = kinds[0] if written.get(KIND) is None else read_choice(kinds, written[KIND])
    return validator_of(sections[kind]).validate_python(written | {KIND: kind})


def _tagged_schema(union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    # pydantic's own discriminator would put the tag into an error's place, as in `objective.dpo.beta`.
    sections = {kind_of(section): section for section in sections_in(union)}
    bare_kind: Any = Literal[tuple(sections)]
    reader = PlainValidator(partial(_read_tagged, sections), json_schema_input_type=bare_kind | union)
    return handler.generate_schema(Annotated[union, reader])


# `Tagged[CrossEntropy | Dpo]` reads `dpo` or `{kind: dpo, beta: 0.1}`. Each section declares its tag as
# `kind: Literal["dpo"] = setting(..., "dpo")`. A mapping without `kind` is of the first section.
Tagged = Annotated[T, GetPydanticSchema(_tagged_schema)]


def _is_section(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Section)


def _without_annotations(hint: Any) -> Any:
    return get_args(hint)[0] if get_origin(hint) is Annotated else hint


def sections_in(hint: Any) -> Iterator[type[Section]]:
    """The sections whose keys a dotted key can reach in a value of this type. Those in a list are out of its reach."""
    hint = _without_annotations(hint)
    if _is_section(hint):
        yield hint
    elif get_origin(hint) is not tuple:
        for argument in get_args(hint):
            yield from sections_in(argument)


def dotted(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def known_keys(section: type[Section], parent: str = "") -> list[str]:
    """Every dotted key that holds a value, with `NAME` for an encoder's name."""
    keys = []
    for name, member in section.settings().items():
        key = dotted(parent, name)
        children = list(sections_in(member.type))
        if not children:
            keys.append(key)
        if get_origin(_without_annotations(member.type)) is dict:
            key = dotted(key, ANY_NAME)
        for child in children:
            keys += known_keys(child, key)
    return list(dict.fromkeys(keys))


def is_tagged(section: type[Section], key: str) -> bool:
    """Whether this dotted key holds a tagged union."""
    patterns = (re.escape(known).replace(ANY_NAME, r"[^.]+") for known in known_keys(section))
    return any(re.fullmatch(pattern, dotted(key, KIND)) for pattern in patterns)

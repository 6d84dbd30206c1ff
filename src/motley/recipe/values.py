"""The types of a recipe's values, as pydantic annotations.

Each type reads a value as people write it in YAML (`1e3` for a count, `Yes` for true, one item in place of a list), and
words its own refusal. pydantic adds the place, and derives the JSON Schema.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BeforeValidator, GetCoreSchemaHandler, GetPydanticSchema, WithJsonSchema
from pydantic_core import CoreSchema

from motley.errors import either
from motley.paths import is_url, url_refusal
from motley.recipe.ranks import parse_ranks

T = TypeVar("T")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
EXPONENT_TEXT = {"type": "string", "pattern": r"^[-+]?[0-9_.]+[eE][-+]?[0-9]+$"}  # YAML 1.1 reads 1e-4 as text


def is_collection(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)


def read_pairs(value: Any) -> dict[str, Any]:
    """Reads a mapping, whose keys become text. A key with nothing under it is an empty mapping."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise ValueError(f"expected `key: value` pairs, got {str(value)[:60]!r}")
    return {str(name): entry for name, entry in value.items()}


def read_choice(choices: tuple[T, ...], value: Any) -> T:
    """Finds the choice that `value` spells, whatever its case."""
    for choice in choices:
        if str(value).strip().lower() == str(choice):
            return choice
    raise ValueError(f"must be {either(choices)}, got {value!r}")


def _read_flag(value: Any) -> bool:
    spelling = str(value).lower()
    if spelling not in BOOLEANS:
        raise ValueError(f"expected true or false, got {value!r}")
    return BOOLEANS[spelling]


def _read_text(value: Any) -> str:
    if value is None or isinstance(value, bool) or is_collection(value) or not str(value).strip():
        raise ValueError(f"expected text, got {value!r}")
    return str(value)


def _read_number(number_type: type, value: Any) -> Any:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if number_type is int and not number.is_integer():
        raise ValueError(f"expected a whole number, got {value!r}")
    if not math.isfinite(number):
        raise ValueError(f"expected a number, got {value!r}")
    if type(value) is number_type:
        return value  # a large integer has lost digits as a float
    return number_type(number)


def _read_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _read_two(value: Any) -> Any:
    if len(_read_list(value)) != 2:
        raise ValueError(f"expected a list of 2 values, got {value!r}")
    return value


@dataclass(frozen=True)
class Bounds:
    """Annotates an `int` or a `float` with its range."""

    least: float
    below: float | None = None

    def __get_pydantic_core_schema__(self, number_type: type, handler: GetCoreSchemaHandler) -> CoreSchema:
        in_json = {"type": "integer" if number_type is int else "number", "minimum": self.least}
        if self.below is not None:
            in_json["exclusiveMaximum"] = self.below
        reader = BeforeValidator(partial(self._read, number_type))
        return handler.generate_schema(
            Annotated[number_type, reader, WithJsonSchema({"anyOf": [in_json, EXPONENT_TEXT]})]
        )

    def _read(self, number_type: type, value: Any) -> Any:
        number = _read_number(number_type, value)
        if self.below is None and number < self.least:
            raise ValueError(f"must be at least {self.least}, got {number}")
        if self.below is not None and not self.least <= number < self.below:
            raise ValueError(f"must be at least {self.least} and below {self.below}, got {number}")
        return number


def _choice_schema(literal: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    return handler.generate_schema(Annotated[literal, BeforeValidator(partial(read_choice, get_args(literal)))])


def _one_or_more_schema(items: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    item = get_args(items)[0]
    return handler.generate_schema(Annotated[items, BeforeValidator(_read_list, json_schema_input_type=item | items)])


class PathKind(Enum):
    """What a path's text may be, apart from a path."""

    PLAIN = auto()
    DATA = auto()  # a glob, or a data set on the hub
    MODEL = auto()  # a model on the hub
    HARDWARE = auto()  # a preset's name
    PLUGIN = auto()  # a module's name


class WrittenPath(str):
    """A path as it was written. `parse` resolves it afterwards, since its base folder depends on its key."""

    kind: PathKind


def _read_path(kind: PathKind, text: str) -> WrittenPath:
    if is_url(text):
        raise ValueError(url_refusal(text))
    path = WrittenPath(text)
    path.kind = kind
    return path


Flag = Annotated[bool, BeforeValidator(_read_flag)]
Text = Annotated[str, BeforeValidator(_read_text)]
Integer = Annotated[int, BeforeValidator(partial(_read_number, int))]
Count = Annotated[int, Bounds(1)]
Natural = Annotated[int, Bounds(0)]
Amount = Annotated[float, Bounds(0)]
Share = Annotated[float, Bounds(0, below=1)]
Ranks = Annotated[tuple[int, ...], BeforeValidator(parse_ranks, json_schema_input_type=str | list[int | str])]

Choice = Annotated[T, GetPydanticSchema(_choice_schema)]  # of a `Literal`
OneOrMore = Annotated[tuple[T, ...], GetPydanticSchema(_one_or_more_schema)]
Two = Annotated[tuple[T, T], BeforeValidator(_read_two)]
ByName = Annotated[dict[str, T], BeforeValidator(read_pairs)]

Location = Annotated[Text, AfterValidator(partial(_read_path, PathKind.PLAIN))]
DataName = Annotated[Text, AfterValidator(partial(_read_path, PathKind.DATA))]
ModelName = Annotated[Text, AfterValidator(partial(_read_path, PathKind.MODEL))]
HardwareName = Annotated[Text, AfterValidator(partial(_read_path, PathKind.HARDWARE))]
PluginName = Annotated[Text, AfterValidator(partial(_read_path, PathKind.PLUGIN))]

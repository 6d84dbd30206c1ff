"""The values in a row's cells, as text, lists, numbers and truth values."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

from motley.data import limits
from motley.data.problems import BadSample
from motley.data.rows.keys import is_empty
from motley.errors import excerpt

MOST_LITERALS = 100_000  # in a list as Python prints it, whose parser needs a kilobyte for each
TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
SURROGATE = re.compile("[\ud800-\udfff]")
_LIST_BEGINNING = re.compile(r"""\s*\[\s*[\[\]{"']""")


def text_of(value: Any) -> str:
    """A text, a number or a truth value as text. Null is the empty text."""
    if isinstance(value, list | dict | bytes):
        raise BadSample("not a text", f"expected text, got {excerpt(value)}")
    if value is None:
        return ""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)  # half an emoji, as cut by a careless tool


def as_list(value: Any) -> list[Any]:
    """A list as it is, and anything else as a list's only entry."""
    return value if isinstance(value, list) else [value]


def json_or_text(value: Any) -> str:
    """An object or a list is written as JSON."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return text_of(value)


def lines_or_text(value: Any) -> str:
    """A cell as it stands in a join of columns: a list has each entry on a line of its own."""
    if isinstance(value, list):
        return "\n".join(json_or_text(entry) for entry in value if not is_empty(entry))
    return json_or_text(value)


def list_of(value: Any, name: str) -> list[Any]:
    """A list, also where it is written into a text, or stored column by column."""
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        value = [dict(zip(value, entry, strict=False)) for entry in zip(*value.values(), strict=False)]
    value = decoded(value)
    if not isinstance(value, list):
        raise BadSample("not a list", f"expected a list under `{name}`, got {excerpt(value)}")
    return [entry for entry in value if entry is not None]


def decoded(cell: Any) -> Any:
    """A list that was written into a text, as JSON or as Python prints it. Anything else is returned as it is."""
    return _parsed(cell) if isinstance(cell, str) and _LIST_BEGINNING.match(cell) else cell


def decoded_object(cell: Any) -> Any:
    """Like `decoded`, for a cell that is expected to hold an object or a list."""
    return _parsed(cell) if isinstance(cell, str) and cell.lstrip().startswith(("{", "[")) else cell


def _parsed(cell: str) -> Any:
    parsers: list[Callable[[str], Any]] = [json.loads]
    if cell.count(",") < MOST_LITERALS:
        parsers.append(ast.literal_eval)
    for parse in parsers:
        try:
            with warnings.catch_warnings(action="ignore"):
                value = parse(cell.strip())
            # The round trip makes lists of tuples, and refuses whatever else JSON lacks.
            value = json.loads(SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False)))
            return cell if limits.too_deep(value, cell) else value
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return cell


def seconds_of(value: Any, name: str) -> float | None:
    """A time in seconds, or None for a cell that pandas has left empty."""
    if _is_blank(value):
        return None
    seconds = _number(value)
    if not 0 <= seconds < math.inf:
        raise BadSample("not a time", f"`{name}` must be seconds, as in 1.5, not {excerpt(value)}")
    return seconds


def stretch_of(start: float | None, end: float | None, duration: float | None) -> tuple[float, float | None]:
    """An offset and a duration. An end counts before a duration, which may be the whole file's."""
    offset = start or 0.0
    if end is None:
        return offset, duration or None
    if end <= offset:
        raise BadSample("not a time", f"the clip ends at {end:g} s, but begins at {offset:g} s")
    return offset, end - offset


def rate_of(value: Any, name: str) -> float | None:
    """Frames a second, or None for a cell that pandas has left empty."""
    if _is_blank(value):
        return None
    rate = _number(value)
    if not 0 < rate < math.inf:
        raise BadSample("not a rate", f"`{name}` must be frames a second, as in 2.5, not {excerpt(value)}")
    return rate


def _is_blank(value: Any) -> bool:
    return value is None or str(value).strip().lower() in ("", "nan")


def switch_of(value: Any, name: str) -> bool:
    """A mask or a weight as true or false. A fraction is refused, and never rounded."""
    number = TRUTH.get(str(value).strip().lower(), _number(value))
    if number not in (0, 1):
        raise BadSample(
            "unsupported weight",
            f"`{name}` is {excerpt(value)}, but an answer is learnt whole (1, true) or not at all (0, false). "
            f"data.ignore: [{name}] learns all answers alike",
        )
    return bool(number)


def _number(value: Any) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan

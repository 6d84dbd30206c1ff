"""The values in a row's cells, as text, lists, numbers and truth values."""

import ast
import json
import math
import re
import warnings
from typing import Any

from motley.data import limits
from motley.data.problems import BadSample
from motley.data.rows.keys import is_empty
from motley.errors import excerpt

MOST_LITERALS = 100_000  # in a list as Python prints it, whose parser needs a kilobyte for each
TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
SURROGATE = re.compile("[\ud800-\udfff]")


def text_of(value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise BadSample("not a text", f"expected text, got {excerpt(value)}")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)  # half an emoji, as cut by a careless tool


def json_or_text(value: Any) -> str:
    """An object or a list is written as JSON."""
    return text_of(json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else value)


def lines_or_text(value: Any) -> str:
    """For a join: a list has each entry on a line of its own."""
    if isinstance(value, list):
        return "\n".join(json_or_text(entry) for entry in value if not is_empty(entry))
    return json_or_text(value)


def list_of(value: Any, name: str) -> list[Any]:
    """A list, also where it is written into a text, or stored column by column."""
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        value = [dict(zip(value, entry, strict=False)) for entry in zip(*value.values(), strict=False)]
    if isinstance(value, str):
        value = decoded(value)
    if not isinstance(value, list):
        raise BadSample("not a list", f"expected a list under `{name}`, got {excerpt(value)}")
    return [entry for entry in value if entry is not None]


def decoded(cell: str) -> Any:
    """A list that was written into a text, as JSON or as Python prints it. Any other text is returned as it is."""
    return _parsed(cell) if re.match(r"""\s*\[\s*[\[\]{"']""", cell) else cell


def decoded_object(cell: Any) -> Any:
    """The same for an object or a list."""
    return _parsed(cell) if isinstance(cell, str) and cell.lstrip().startswith(("{", "[")) else cell


def _parsed(cell: str) -> Any:
    for parse in (json.loads, ast.literal_eval) if cell.count(",") < MOST_LITERALS else (json.loads,):
        try:
            with warnings.catch_warnings(action="ignore"):
                value = json.loads(SURROGATE.sub("\ufffd", json.dumps(parse(cell.strip()), ensure_ascii=False)))
            return cell if limits.too_deep(value, cell) else value
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return cell


def seconds_of(value: Any, name: str) -> float | None:
    """None for a cell that pandas has left empty."""
    if value is None or str(value).strip().lower() in ("", "nan"):
        return None
    seconds = _number(value)
    if not 0 <= seconds < math.inf:
        raise BadSample("not a time", f"`{name}` must be seconds, as in 1.5, not {excerpt(value)}")
    return seconds


def switch_of(value: Any, name: str) -> bool:
    """Of a mask or a weight. A fraction is never rounded."""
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

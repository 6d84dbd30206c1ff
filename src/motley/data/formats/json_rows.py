"""JSON Lines, a JSON array, or objects one after the other over any number of lines. All are streamed.

An array is streamed with the standard library's decoder and not with ijson, whose errors have no line or column, which
says nothing of where a row began, and which refuses the NaN that pandas and Python write.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

from motley.data import limits
from motley.data.formats.file import BLANK, DataFile, Row, undecoded
from motley.data.problems import BadSample
from motley.data.rows.messages import is_message

BLOCK = 2**20  # characters
MOST_SKIPPED = 4  # times the limit of a row. A longer line cannot even be skipped
WIDE_LINE = 80  # characters, beyond which a row's place has its column too
LONGEST_TOKEN = 16  # characters. An error so near the end of a block may only mean that the block ends there
HUGE_NUMBER = "it holds a number of thousands of digits"
_SPACE = re.compile(f"[{BLANK}]*")
_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string is unambiguous


def recognises(file: DataFile) -> bool:
    return file.text().read(BLOCK).lstrip(BLANK)[:1] in "[{"  # an empty file too


def rows(file: DataFile) -> Iterator[Row]:
    beginning = file.text().read(BLOCK).lstrip(BLANK)
    first_line, _, rest = beginning.partition("\n")
    if first_line.startswith("["):
        if not _begins_with_message(beginning) and not (rest.strip(BLANK) and _is_chat(first_line)):
            return _ValueStream(file).rows(in_array=True)
        spans_lines = _runs_on(first_line)  # each row is a list of messages
    else:
        # A first line that is only broken must not make the whole file one value.
        may_span_lines = first_line.rstrip(BLANK).endswith(("{", "[", ",")) or rest.lstrip(BLANK)[:1] not in "{"
        spans_lines = may_span_lines and _runs_on(first_line)
    return _ValueStream(file).rows(in_array=False) if spans_lines else _lines(file)


def _begins_with_message(array: str) -> bool:
    """Whether an array is one chat, and no list of rows."""
    try:
        first = _DECODER.raw_decode(array[1:].lstrip(BLANK))[0]
    except (RecursionError, ValueError):
        return False
    return is_message(first) and any(str(key).lower() in ("content", "value") for key in first)


def _is_chat(line: str) -> bool:
    """Whether a line is a whole list of messages, even if the first of them is faulty."""
    value = parsed(line)
    return isinstance(value, list) and any(map(is_message, value))


def _runs_on(line: str) -> bool:
    """Whether a first line is the beginning of a value, or is followed by a comma."""
    line = line.rstrip(BLANK)
    try:
        _DECODER.decode(line)
    except json.JSONDecodeError as error:
        return error.pos >= len(line) - 1
    except (RecursionError, ValueError):
        pass
    return False


def _lines(file: DataFile) -> Iterator[Row]:
    text = file.text()
    for number in count(1):
        line = text.readline(limits.ROW_BYTES + 1)
        if not line:
            return
        if len(line) > limits.ROW_BYTES:
            yield Row(f"line {number}", BadSample("row too large", limits.LONG_ROW), 0)
            rest = islice(iter(lambda: text.readline(limits.ROW_BYTES), ""), MOST_SKIPPED)
            if not any(piece.endswith("\n") for piece in chain([line], rest)) and text.read(1):
                raise file.error(f"row too large: {limits.LONG_ROW}", f"line {number}")
        elif line.strip(BLANK):
            yield Row(f"line {number}", parsed(line), len(line))


def parsed(text: str) -> Any:
    """The one JSON value in a text, or a `BadSample`."""
    try:
        return _checked(_DECODER.decode(text.rstrip(BLANK).lstrip("\ufeff")), text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if error.lineno > 1 else ""
        return undecoded(text) or BadSample("invalid JSON", f"{line}column {error.colno}: {error.msg}")
    except RecursionError:
        return BadSample("row too deep", limits.DEEP_ROW)
    except ValueError:
        return BadSample("invalid JSON", HUGE_NUMBER)


def _checked(value: Any, text: str) -> Any:
    if limits.too_deep(value, text):
        return BadSample("row too deep", limits.DEEP_ROW)
    return undecoded(text) or value


class _ValueStream:
    """A window on the text, which grows until the next value is whole. After a fault, no later row can be found."""

    def __init__(self, file: DataFile) -> None:
        self.file = file
        self.source = file.text()
        self.window = ""
        self.position = 0  # in the window
        self.line = 1  # of that position in the file
        self.column = 1

    def rows(self, in_array: bool) -> Iterator[Row]:
        if not in_array:
            while self._peek():
                yield self._row()
                self._skip(",")
            return
        self._skip("[")
        while not self._skip("]"):
            yield self._row()
            if not self._skip(",") and self._peek() != "]":
                raise self._invalid("Expecting ',' or ']'", self.position)
        if self._peek():
            raise self._invalid("Extra data after the array", self.position)

    def _row(self) -> Row:
        place = f"line {self.line}, column {self.column}" if self.column > WIDE_LINE else f"line {self.line}"
        value, end = self._decode(place)
        text = self.window[self.position : end]
        self._move_to(end)
        if len(text) > limits.ROW_BYTES:
            return Row(place, BadSample("row too large", limits.LONG_ROW), 0)
        return Row(place, _checked(value, text), len(text))

    def _decode(self, place: str) -> tuple[Any, int]:
        """The next value, and where it ends in the window."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self.window, self.position)
                if end < len(self.window) or not self._read_more():  # a number may go on in the next block
                    return value, end
            except json.JSONDecodeError as error:
                is_cut_off = error.pos > len(self.window) - LONGEST_TOKEN or error.msg.startswith("Unterminated")
                if is_cut_off and len(self.window) - self.position > limits.ROW_BYTES:
                    raise self.file.error(f"row too large: {limits.LONG_ROW}", place) from None
                if not is_cut_off or not self._read_more():
                    raise self._invalid(error.msg, error.pos) from None
            except RecursionError:
                raise self.file.error(f"row too deep: {limits.DEEP_ROW}", place) from None
            except ValueError:
                raise self.file.error(f"invalid JSON: {HUGE_NUMBER}", place) from None

    def _read_more(self) -> bool:
        """Drops what has been read from the window, and at least doubles the rest. False at the file's end."""
        block = self.source.read(max(BLOCK, len(self.window) - self.position))
        if block:
            self.window = self.window[self.position :] + block
            self.position = 0
        return bool(block)

    def _move_to(self, position: int) -> None:
        line_breaks = self.window.count("\n", self.position, position)
        if line_breaks:
            self.line += line_breaks
            self.column = position - self.window.rfind("\n", self.position, position)
        else:
            self.column += position - self.position
        self.position = position

    def _peek(self) -> str:
        """Moves to the next character that is not blank, and returns it. There is none at the file's end."""
        while True:
            self._move_to(_SPACE.match(self.window, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.window) or not self._read_more():
                return self.window[self.position : self.position + 1]

    def _skip(self, character: str) -> bool:
        """Moves past this character and the blanks after it, if it is the next."""
        if self._peek() != character:
            return False
        self._move_to(self.position + 1)
        self._peek()
        return True

    def _invalid(self, problem: str, position: int) -> Exception:
        self._move_to(position)
        return self.file.error(f"invalid JSON: {problem}", f"line {self.line}, column {self.column}")

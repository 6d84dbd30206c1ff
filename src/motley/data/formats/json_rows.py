"""JSON Lines, a JSON array, or objects one after the other over any number of lines. All are streamed."""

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
PASSED_OVER = 4  # times the limit. A longer row cannot even be skipped
ENDLESS = "it holds a number of thousands of digits"
_SPACE = re.compile(f"[{BLANK}]*")
_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string is unambiguous


def recognises(file: DataFile) -> bool:
    return file.text().read(BLOCK).lstrip(BLANK)[:1] in "[{"  # an empty file too


def rows(file: DataFile) -> Iterator[Row]:
    opening, _, rest = file.text().read(BLOCK).lstrip(BLANK).partition("\n")
    spread = opening.rstrip(BLANK).endswith(("{", "[", ",")) or rest.lstrip(BLANK)[:1] not in "{"
    if opening.startswith("[") and not _begins_with_message(f"{opening}\n{rest}"):
        return _Values(file).rows(in_array=True)
    if opening.startswith("[") and not _runs_on(opening):  # each line is a list of messages
        return _lines(file)
    if opening.startswith("[") or (spread and _runs_on(opening)):
        return _Values(file).rows(in_array=False)
    return _lines(file)


def _begins_with_message(array: str) -> bool:
    """Then the array is one chat, and no list of rows."""
    try:
        first = _DECODER.raw_decode(array[1:].lstrip(BLANK))[0]
    except (RecursionError, ValueError):
        return False
    return is_message(first) and any(str(key).lower() in ("content", "value") for key in first)


def _runs_on(line: str) -> bool:
    """Whether a first line is the beginning of a value, or is followed by a comma."""
    try:
        _DECODER.decode(line := line.rstrip(BLANK))
    except json.JSONDecodeError as error:
        return error.pos >= len(line) - 1
    except (RecursionError, ValueError):
        pass
    return False


def _lines(file: DataFile) -> Iterator[Row]:
    text = file.text()
    for number in count(1):
        if not (line := text.readline(limits.ROW_BYTES + 1)):
            return
        if len(line) > limits.ROW_BYTES:
            yield Row(f"line {number}", BadSample("row too large", limits.LONG_ROW), 0)
            rest = islice(iter(lambda: text.readline(limits.ROW_BYTES), ""), PASSED_OVER)
            if not any(piece.endswith("\n") for piece in chain([line], rest)) and text.read(1):
                raise file.error(f"row too large: {limits.LONG_ROW}", f"line {number}")
        elif line.strip(BLANK):
            yield Row(f"line {number}", parsed(line), len(line))


def parsed(text: str) -> Any:
    """One value, or a `BadSample`."""
    try:
        return _checked(_DECODER.decode(text.rstrip(BLANK).lstrip("\ufeff")), text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " * (error.lineno > 1)
        return undecoded(text) or BadSample("invalid JSON", f"{line}column {error.colno}: {error.msg}")
    except RecursionError:
        return BadSample("row too deep", limits.DEEP_ROW)
    except ValueError:
        return BadSample("invalid JSON", ENDLESS)


def _checked(value: Any, text: str) -> Any:
    if limits.too_deep(value, text):
        return BadSample("row too deep", limits.DEEP_ROW)
    return undecoded(text) or value


class _Values:
    """A window on the text, which grows until the next value is whole. After a fault, no later row can be found."""

    def __init__(self, file: DataFile) -> None:
        self.file, self.source = file, file.text()
        self.text, self.at = "", 0
        self.line, self.column = 1, 1  # of `at`

    def rows(self, in_array: bool) -> Iterator[Row]:
        if in_array:
            self._takes("[")
        while not (self._takes("]") if in_array else not self._peek()):
            yield self._row()
            if not self._takes(",") and in_array and self._peek() != "]":
                raise self._invalid("Expecting ',' or ']'", self.at)
        if self._peek():
            raise self._invalid("Extra data after the array", self.at)

    def _row(self) -> Row:
        place = f"line {self.line}" + f", column {self.column}" * (self.column > 80)  # many rows may share a line
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
                if end < len(self.text) or not self._more():
                    break
            except json.JSONDecodeError as error:
                cut_off = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                if cut_off and len(self.text) - self.at > limits.ROW_BYTES:
                    raise self.file.error(f"row too large: {limits.LONG_ROW}", place) from None
                if not cut_off or not self._more():
                    raise self._invalid(error.msg, error.pos) from None
            except RecursionError:
                raise self.file.error(f"row too deep: {limits.DEEP_ROW}", place) from None
            except ValueError:
                raise self.file.error(f"invalid JSON: {ENDLESS}", place) from None
        text = self.text[self.at : end]
        self._move(end)
        if len(text) > limits.ROW_BYTES:
            return Row(place, BadSample("row too large", limits.LONG_ROW), 0)
        return Row(place, _checked(value, text), len(text))

    def _more(self) -> bool:
        if block := self.source.read(max(BLOCK, len(self.text) - self.at)):
            self.text, self.at = self.text[self.at :] + block, 0
        return bool(block)

    def _move(self, to: int) -> None:
        breaks = self.text.count("\n", self.at, to)
        self.column = to - self.text.rfind("\n", self.at, to) if breaks else self.column + to - self.at
        self.line, self.at = self.line + breaks, to

    def _peek(self) -> str:
        """The next character that is not blank."""
        while True:
            self._move(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._more():
                return self.text[self.at : self.at + 1]

    def _takes(self, mark: str) -> bool:
        if found := self._peek() == mark:
            self._move(self.at + 1)
            self._peek()
        return found

    def _invalid(self, problem: str, at: int) -> Exception:
        self._move(at)
        return self.file.error(f"invalid JSON: {problem}", f"line {self.line}, column {self.column}")

"""Data files, and the rows in them: a JSON array or JSON Lines, told apart by content."""

import codecs
import glob
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from motley.data.problems import BadSample
from motley.errors import MotleyError

SUFFIXES = (".json", ".jsonl", ".ndjson", ".json.gz", ".jsonl.gz")
BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BLANK = " \t\r\n\ufeff\x1a"  # a byte-order mark turns up inside files that were joined
_SPACE = re.compile(f"[{_BLANK}]*")
_UNDECODED = re.compile("[\udc80-\udcff]")

Row = tuple[int, Any]  # the line it starts on, and its value or a `BadSample`


def find_files(key: str, patterns: Iterable[str]) -> list[Path]:
    """The files of paths, globs and folders, in a fixed order."""
    files: list[Path] = []
    for pattern in patterns:
        matches = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))
        if not matches:
            raise MotleyError(
                f"{key}: {'nothing matches' if glob.has_magic(pattern) else 'there is no file'} {pattern}"
            )
        for path in map(Path, matches):
            inside = sorted(f for f in path.iterdir() if f.name.lower().endswith(SUFFIXES)) if path.is_dir() else [path]
            if not (inside := [file for file in inside if file == path or not file.name.startswith(".")]):
                raise MotleyError(f"{key}: the folder {path} holds no .json or .jsonl file")
            files += inside
    return files


def read_rows(file: Path) -> Iterator[Row]:
    try:
        with _open(file) as text:
            lines = ((number, line) for number, line in enumerate(text, start=1) if line.strip(_BLANK))
            if (first := next(lines, None)) is None:
                return
            opening = first[1].strip(_BLANK)
            if opening[0] not in "[{":
                raise MotleyError(f"{file}, line {first[0]}: neither JSON nor JSON Lines; it begins {opening[:30]!r}")
            if opening[0] == "[" or opening[-1] in "{[,":
                yield from _values(file, "\n" * (first[0] - 1) + first[1] + text.read())
            else:
                yield from ((number, _line(line)) for number, line in chain([first], lines))
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise MotleyError(f"{file}: cannot be read: {error}") from None


def _open(file: Path) -> TextIO:
    with file.open("rb") as raw:
        zipped = raw.read(2) == b"\x1f\x8b"
    stream: Any = gzip.open(file) if zipped else file.open("rb")  # noqa: SIM115
    start = stream.peek(4)[:4]
    encoding = next((name for bom, name in BOMS if start.startswith(bom)), "utf-8-sig")
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def _not_utf8(text: str, start: int, stop: int) -> BadSample | None:
    if stray := _UNDECODED.search(text, start, stop):
        return BadSample("not UTF-8", f"byte 0x{ord(stray[0]) - 0xDC00:02x}; save the file as UTF-8")
    return None


def _line(line: str) -> Any:
    try:
        return _not_utf8(line, 0, len(line)) or json.loads(line.rstrip(_BLANK).lstrip("\ufeff"))
    except json.JSONDecodeError as error:
        return BadSample("invalid JSON", f"column {error.colno}: {error.msg}")
    except (RecursionError, ValueError):
        return BadSample("invalid JSON", "it is nested too deeply, or holds an endless number")


def _values(file: Path, text: str) -> Iterator[Row]:
    """The elements of an array, or objects one after the other, each over any number of lines."""
    decoder, line, counted = json.JSONDecoder(), 1, 0

    def skip(at: int) -> int:
        return _SPACE.match(text, at).end()  # type: ignore[union-attr]

    at = skip(0)
    in_array = text[at] == "["
    at = skip(at + in_array)
    try:
        while not (text.startswith("]", at) if in_array else at == len(text)):
            line, counted = line + text.count("\n", counted, at), at
            value, end = decoder.raw_decode(text, at)
            yield line, _not_utf8(text, at, end) or value
            at = skip(end)
            if in_array and not text.startswith((",", "]"), at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
            at = skip(at + text.startswith(",", at))
        if in_array and skip(at + 1) < len(text):
            raise json.JSONDecodeError("Extra data after the array", text, skip(at + 1))
    except json.JSONDecodeError as error:
        raise MotleyError(f"{file}, line {error.lineno}, column {error.colno}: invalid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise MotleyError(f"{file}, line {line}: invalid JSON: nested too deeply, or an endless number") from None

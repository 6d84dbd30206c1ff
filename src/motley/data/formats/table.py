"""CSV and TSV. The header is the first line that names known columns, and it shows the delimiter."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from motley.data import limits
from motley.data.formats.file import BLANK, DataFile, Row, undecoded
from motley.data.problems import BadSample
from motley.data.rows.cells import decoded
from motley.errors import excerpt
from motley.recipe.columns import column_name

DELIMITERS = ",\t;|"
TITLE_LINES = 20  # that may stand above the header
HEADER_CHARACTERS = 2**16
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")


@dataclass(frozen=True)
class _Header:
    line: int
    cells: list[str]
    names: list[str]
    dialect: dict[str, Any]


def recognises(file: DataFile) -> bool:
    return True


def rows(file: DataFile) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
    header = _header(file)
    if header.dialect["delimiter"] == "\t" and not _is_quoted(file, header):
        header = _unquoted(header)
    try:
        for line, cells in _records(file, header):
            if cells != header.cells:  # files that were joined repeat it
                yield Row(f"line {line}", _value(cells, header.names), sum(map(len, cells)))
    except _Misquoted as error:
        cure = 'a cell that begins with " must end with one, and double those inside'
        raise file.error(f"invalid CSV: {error.args[1]}; {cure}", f"line {error.args[0]}") from None


class _Misquoted(Exception):
    pass


def _names(cells: list[str]) -> list[str]:
    return [column_name(cell) for cell in cells]


def _header(file: DataFile) -> _Header:
    text, seen = file.text(), list[str]()
    # Where one column does not show the delimiter, the file's name decides.
    delimiters = "\t" + DELIMITERS if ".tsv" in file.path.name.lower() else DELIMITERS
    for number in range(1, TITLE_LINES + 2):
        line = text.readline(HEADER_CHARACTERS).strip("\n\ufeff")
        if "\0" in line:
            raise file.error("is none of JSON, JSON Lines, CSV, TSV, Parquet, Arrow or tar")
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in delimiters}
        known = {mark: [name for name in _names(cells) if name in file.columns] for mark, cells in splits.items()}
        best = max(splits, key=lambda mark: (len(known[mark]), len(splits[mark])))
        if known[best]:
            if bad := undecoded(line):
                raise file.error(str(bad), f"line {number}")
            if twice := next((name for name in known[best] if known[best].count(name) > 1), None):
                raise file.error(f"the column {twice} is there twice; rename one", f"line {number}")
            spaced = best != "\t" and f"{best} " in line
            return _Header(number, splits[best], _names(splits[best]), {"delimiter": best, "skipinitialspace": spaced})
        seen += [line] * bool(line.strip(BLANK))
    raise file.error(
        f"is no JSON, and as a table it has no known column; it begins {excerpt(''.join(seen[:1]), 80)}. "
        "If that is its header, say what the columns hold in data.columns"
    )


def _records(file: DataFile, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with the line it begins on."""
    text, size, line = file.text(), 0, header.line + 1

    def lines() -> Iterator[str]:
        nonlocal size
        for own in islice(iter(lambda: text.readline(limits.ROW_BYTES + 1), ""), header.line, None):
            if (size := size + len(own)) > limits.ROW_BYTES:
                raise file.error(f"row too large: {limits.LONG_ROW}", f"line {line}")
            yield own.lstrip("\ufeff")

    reader = csv.reader(lines(), strict=True, **header.dialect)
    try:
        for cells in reader:
            if any(cell.strip(BLANK) for cell in cells):
                yield line, cells
            size, line = 0, header.line + reader.line_num + 1
    except csv.Error as error:
        raise _Misquoted(line, error) from None


def _is_quoted(file: DataFile, header: _Header) -> bool:
    """Many TSV files have no quoting, so that a cell may begin with a quotation mark of its own."""
    try:
        doubt = next((line for line, cells in _records(file, header) if any(map(_holds_a_row, cells))), None)
        if doubt is None:
            return True
        deque(_records(file, header), 0)
    except _Misquoted:
        doubt = None
    if any(len(cells) != len(header.names) for _, cells in _records(file, _unquoted(header))):
        return True
    if doubt:
        problem = 'its " may open a cell of several lines, or be text; save the file as CSV or JSON Lines'
        raise file.error(problem, f"line {doubt}")
    return False


def _holds_a_row(cell: str) -> bool:
    return "\t" in cell and "\n" in cell


def _unquoted(header: _Header) -> _Header:
    return replace(header, dialect=header.dialect | {"quoting": csv.QUOTE_NONE})


def _value(cells: list[str], names: list[str]) -> Any:
    width = max(at for at, name in enumerate(names, 1) if name)
    if any(cell.strip(BLANK) for cell in cells[width:]):
        detail = f"it has {len(cells)} cells, and the header {width}; put quotes around a cell that holds the delimiter"
        return BadSample("too many cells", detail)
    values = (decoded(cell) if _MESSAGES.match(cell) else cell for cell in cells + [""] * (width - len(cells)))
    row: dict[str, Any] = {}
    for number, (name, value) in enumerate(zip(names[:width], values, strict=False), 1):
        row[name if name and name not in row else f"{name or 'column'}_{number}"] = value  # so that none is lost
    return undecoded("".join(cells)) or row

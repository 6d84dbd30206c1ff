"""CSV and TSV. The header is the first line that names known columns, and it shows the delimiter."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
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
FENCE = "```"  # the line that closes a table which was copied from Markdown
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")


@dataclass(frozen=True)
class _Header:
    line: int
    cells: list[str]  # as they are written
    names: list[str]  # see `column_name`
    dialect: dict[str, Any]  # for `csv.reader`


class _Misquoted(Exception):
    def __init__(self, line: int, cause: csv.Error) -> None:
        super().__init__(cause)
        self.line = line


def recognises(file: DataFile) -> bool:
    """This format is asked last, and says what is wrong with a file that is no table either."""
    return True


def rows(file: DataFile) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
    header = _header(file)
    if header.dialect["delimiter"] == "\t" and not _is_quoted(file, header):
        header = _unquoted(header)
    try:
        for line, cells in _records(file, header):
            is_repeated_header = cells == header.cells  # as in files that were joined
            if not is_repeated_header and cells != [FENCE]:
                yield Row(f"line {line}", _value(cells, header.names), sum(map(len, cells)))
    except _Misquoted as error:
        cure = 'a cell that begins with " must end with one, and double those inside'
        raise file.error(f"invalid CSV: {error}; {cure}", f"line {error.line}") from None


def _header(file: DataFile) -> _Header:
    text = file.text()
    first_line = ""
    for number in range(1, TITLE_LINES + 2):
        line = text.readline(HEADER_CHARACTERS).strip("\n\ufeff")
        if "\0" in line:
            raise file.error("is none of JSON, JSON Lines, CSV, TSV, Parquet, Arrow or tar, and no text: it has a NUL")
        if header := _as_header(line, number, file):
            return header
        if not first_line and line.strip(BLANK):
            first_line = line
    raise file.error(
        f"is no JSON, and as a table it has no known column; it begins {excerpt(first_line, 80)}. "
        "If that is its header, say what the columns hold in data.columns"
    )


def _as_header(line: str, number: int, file: DataFile) -> _Header | None:
    """The line, split at the delimiter that gives the most known columns. None if it names no known column."""

    def split(delimiter: str) -> list[str]:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])

    def known_names(cells: list[str]) -> list[str]:
        return [name for name in map(column_name, cells) if name in file.columns]

    # Where one column does not show the delimiter, the file's name decides.
    delimiters = "\t" + DELIMITERS if ".tsv" in file.path.name.lower() else DELIMITERS
    delimiter = max(delimiters, key=lambda mark: (len(known_names(split(mark))), len(split(mark))))
    cells = split(delimiter)
    known = known_names(cells)
    if not known:
        return None
    if bad := undecoded(line):
        raise file.error(str(bad), f"line {number}")
    for name in known:
        if known.count(name) > 1:
            raise file.error(f"the column {name} is there twice; rename one", f"line {number}")
    is_spaced = delimiter != "\t" and f"{delimiter} " in line
    dialect = {"delimiter": delimiter, "skipinitialspace": is_spaced}
    return _Header(number, cells, list(map(column_name, cells)), dialect)


def _records(file: DataFile, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """The records below the header that are not blank, each with the line that it begins on."""
    text = file.text()
    record_size = 0
    record_line = header.line + 1

    def lines() -> Iterator[str]:
        nonlocal record_size
        every_line = iter(lambda: text.readline(limits.ROW_BYTES + 1), "")
        for line in islice(every_line, header.line, None):
            record_size += len(line)
            if record_size > limits.ROW_BYTES:
                raise file.error(f"row too large: {limits.LONG_ROW}", f"line {record_line}")
            yield line.lstrip("\ufeff")

    reader = csv.reader(lines(), strict=True, **header.dialect)
    try:
        for cells in reader:
            if any(cell.strip(BLANK) for cell in cells):
                yield record_line, cells
            record_size = 0
            record_line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise _Misquoted(record_line, error) from None


def _is_quoted(file: DataFile, header: _Header) -> bool:
    """Whether a TSV file uses quoting. Many don't, so that a cell may begin with a quotation mark of its own."""
    doubtful_line = None  # where quotation marks would make one cell of what looks like several rows
    try:
        for line, cells in _records(file, header):
            if doubtful_line is None and any("\t" in cell and "\n" in cell for cell in cells):
                doubtful_line = line
        if doubtful_line is None:
            return True
    except _Misquoted:
        doubtful_line = None
    if any(len(cells) != len(header.names) for _, cells in _records(file, _unquoted(header))):
        return True
    if doubtful_line:
        problem = 'its " may open a cell of several lines, or be text; save the file as CSV or JSON Lines'
        raise file.error(problem, f"line {doubtful_line}")
    return False


def _unquoted(header: _Header) -> _Header:
    return replace(header, dialect=header.dialect | {"quoting": csv.QUOTE_NONE})


def _value(cells: list[str], names: list[str]) -> Any:
    """A record as a row, or a `BadSample`."""
    width = max(number for number, name in enumerate(names, 1) if name)
    if any(cell.strip(BLANK) for cell in cells[width:]):
        detail = f"it has {len(cells)} cells, and the header {width}; put quotes around a cell that holds the delimiter"
        return BadSample("too many cells", detail)
    row: dict[str, Any] = {}
    for number, (name, cell) in enumerate(zip_longest(names[:width], cells[:width], fillvalue=""), 1):
        if not name or name in row:  # so that no cell is lost
            name = f"{name or 'column'}_{number}"
        row[name] = decoded(cell) if _MESSAGES.match(cell) else cell
    return undecoded("".join(cells)) or row

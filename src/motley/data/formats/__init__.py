"""Containers of rows, told apart by their first bytes."""

import lzma
import zlib
from collections.abc import Iterator
from typing import Protocol

from motley.data.formats import coco, columnar, json_rows, prose, sidecars, table, tar
from motley.data.formats.file import DataFile, Row
from motley.errors import MotleyError, first_line

REFUSED = {  # by a file's first bytes
    b"PK\x03\x04": "is a zip archive or an Excel workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook; save it as CSV",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard; unpack it, or compress it with gzip",
    b"version https://git-lfs": "is only a pointer to a file in Git LFS; run `git lfs pull`",
}


class Format(Protocol):
    """A kind of data file. A module with these two functions will do."""

    def recognises(self, file: DataFile) -> bool: ...

    def rows(self, file: DataFile) -> Iterator[Row]: ...


FORMATS: list[Format] = [columnar, tar, prose, coco, json_rows, table]  # the first that recognises a file reads it


def register(kind: Format) -> None:
    """Adds a format, which is asked before all others whether it recognises a file."""
    FORMATS.insert(0, kind)


def format_names() -> list[str]:
    """The names of all formats, those that plugins have registered among them."""
    return [getattr(kind, "__name__", type(kind).__qualname__) for kind in FORMATS]


def read_rows(file: DataFile) -> Iterator[Row]:
    try:
        if file.path.is_dir():
            yield from sidecars.rows(file)
            return
        for magic, problem in REFUSED.items():
            if file.head.startswith(magic):
                raise file.error(problem)
        reader = next(kind for kind in FORMATS if kind.recognises(file))
        yield from reader.rows(file)
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise MotleyError(f"{file.path}: cannot be read: {first_line(error)}") from None
    finally:
        file.close()

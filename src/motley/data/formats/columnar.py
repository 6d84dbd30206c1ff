"""Parquet, and the Arrow files that the `datasets` library writes."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from motley.data import limits
from motley.data.formats.file import DataFile, Row
from motley.data.formats.members import UNOPENED
from motley.data.problems import BadSample, caught
from motley.errors import first_line
from motley.recipe.columns import NUMBERED_MEDIUM, column_name

# The bytes that each kind of file begins with.
PARQUET = b"PAR1"
ARROW_FILE = b"ARROW1"
ARROW_STREAM = b"\xff\xff\xff\xff"

ROWS = 64  # in memory at once, with their media
BUFFER_BYTES = 2**20
PLAIN_TYPES = (
    pa.types.is_string,
    pa.types.is_large_string,
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_boolean,
    pa.types.is_null,
)

Batches = Iterator[tuple[pa.RecordBatch, dict[str, Any]]]  # each with stand-ins for the columns that it leaves out


def recognises(file: DataFile) -> bool:
    return file.head.startswith((PARQUET, ARROW_FILE, ARROW_STREAM))


def rows(file: DataFile) -> Iterator[Row]:
    numbers = count(1)
    batches = _parquet_batches(file) if file.head.startswith(PARQUET) else _arrow_batches(file)
    try:
        for batch, stand_ins in batches:
            row_size = batch.nbytes // max(len(batch), 1)
            class_names = _class_names(batch.schema)
            for cells in batch.to_pylist():
                for column in class_names.keys() & cells.keys():
                    cells[column] = _named_class(cells[column], class_names[column])
                yield Row(f"row {next(numbers)}", caught(_row, cells, stand_ins, file), row_size)
    except (pa.ArrowException, ValueError, OverflowError, AttributeError) as error:
        raise file.error(f"is damaged or cut short: {first_line(error)}") from None


def _row(cells: dict[str, Any], stand_ins: dict[str, Any], file: DataFile) -> dict[str, Any]:
    return stand_ins | {name: _stored(cell, file, depth=1, is_media=name == "bytes") for name, cell in cells.items()}


def _wanted(schema: pa.Schema, file: DataFile) -> list[str]:
    """All columns but those of no known meaning that hold what is bulky or no text: bytes, vectors, dates."""

    def is_wanted(column: pa.Field) -> bool:
        name = column_name(column.name)
        return name in file.columns or NUMBERED_MEDIUM.fullmatch(name) is not None or _is_plain(column.type)

    return [column.name for column in schema if is_wanted(column)] or schema.names[:1]


def _is_plain(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return all(_is_plain(inner.type) for inner in kind)
    if pa.types.is_dictionary(kind) or pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return _is_plain(kind.value_type) and not pa.types.is_floating(kind.value_type)
    return any(is_type(kind) for is_type in PLAIN_TYPES)


def _stand_ins(schema: pa.Schema, wanted: list[str]) -> dict[str, Any]:
    """For each column that is not read, a value that says only whether it may hold media."""
    others = (column for column in schema if column.name not in wanted)
    return {column.name: {"bytes": UNOPENED} if "binary" in str(column.type) else [UNOPENED] for column in others}


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The names of each column's classes, where the `datasets` library has stored classes by their numbers."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = {}
    for column, feature in described.get("info", {}).get("features", {}).items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            names[column] = feature.get("names", [])
    return names


def _named_class(number: Any, names: list[str]) -> Any:
    """A class's name, or None for the -1 that stands for no class."""
    if isinstance(number, list):
        return [_named_class(entry, names) for entry in number]
    return names[number] if isinstance(number, int) and 0 <= number < len(names) else None


def _parquet_batches(file: DataFile) -> Batches:
    source = pq.ParquetFile(file.stream(), buffer_size=BUFFER_BYTES, pre_buffer=False)
    schema = source.schema_arrow
    done = 0
    file.share = lambda: done / max(source.metadata.num_rows, 1)
    wanted = _wanted(schema, file)
    stand_ins = _stand_ins(schema, wanted)
    for batch in source.iter_batches(ROWS, columns=wanted, use_threads=False):
        done += len(batch)
        yield batch.replace_schema_metadata(schema.metadata), stand_ins


def _arrow_batches(file: DataFile) -> Batches:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if file.head.startswith(ARROW_FILE):
        source = pa.ipc.open_file(file.stream(), options=options)
        batches = map(source.get_batch, range(source.num_record_batches))
    else:
        batches = source = pa.ipc.open_stream(file.stream(), options=options)
    wanted = _wanted(source.schema, file)
    stand_ins = _stand_ins(source.schema, wanted)
    for batch in batches:
        for start in range(0, len(batch), ROWS):
            yield batch.select(wanted).slice(start, ROWS), stand_ins


def _stored(value: Any, file: DataFile, depth: int, is_media: bool = False) -> Any:
    """A cell with the bytes of media replaced by where they are kept. Some writers store text as bytes too."""
    if depth > limits.NESTING:
        raise BadSample("row too deep", limits.DEEP_ROW)
    if isinstance(value, dict):
        # A struct has every field that any row has, and tools' schemas and arguments must not show those of others.
        filled = ((name, entry) for name, entry in value.items() if entry is not None)
        return {name: _stored(entry, file, depth + 1, name == "bytes") for name, entry in filled}
    if isinstance(value, list) and not (value and isinstance(value[0], float)):
        return [_stored(entry, file, depth + 1) for entry in value]
    if not isinstance(value, bytes) or not value:
        return value
    limits.check_media_bytes(len(value), "a cell")
    if not is_media and b"\0" not in value:
        with suppress(UnicodeDecodeError):
            return value.decode()
    return file.keep(value)

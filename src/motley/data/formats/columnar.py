"""Parquet, and the Arrow files that the `datasets` library writes."""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from motley.data import limits
from motley.data.formats.file import DataFile, Row
from motley.data.formats.members import UNOPENED
from motley.data.problems import BadSample
from motley.errors import first_line
from motley.recipe.columns import NUMBERED_MEDIUM, column_name

PARQUET, ARROW_FILE, ARROW_STREAM = MARKS = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
ROWS = 64  # in memory at once, with their media
BUFFER = 2**20


def recognises(file: DataFile) -> bool:
    return file.head.startswith(MARKS)


def rows(file: DataFile) -> Iterator[Row]:
    numbers = count(1)
    try:
        for others, batch in _parquet(file) if file.head.startswith(PARQUET) else _arrow(file):
            size, classes = batch.nbytes // max(len(batch), 1), _class_names(batch.schema)
            for values in batch.to_pylist():
                for name in classes.keys() & values.keys():
                    values[name] = _named_class(values[name], classes[name])
                value: Any
                try:
                    value = others | {name: _stored(entry, file, 1, name == "bytes") for name, entry in values.items()}
                except BadSample as bad:
                    value = bad
                yield Row(f"row {next(numbers)}", value, size)
    except (pa.ArrowException, ValueError, OverflowError, AttributeError) as error:
        raise file.error(f"is damaged or cut short: {first_line(error)}") from None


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
    plain = (
        pa.types.is_string,
        pa.types.is_large_string,
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_boolean,
    )
    return any(is_kind(kind) for is_kind in plain) or pa.types.is_null(kind)


def _stand_ins(schema: pa.Schema, wanted: list[str]) -> dict[str, Any]:
    """For each column that is not read, a value that says only whether it may hold media."""
    others = (column for column in schema if column.name not in wanted)
    return {column.name: {"bytes": UNOPENED} if "binary" in str(column.type) else [UNOPENED] for column in others}


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """By column, where the `datasets` library has stored classes by their numbers."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = {}
    for column, feature in described.get("info", {}).get("features", {}).items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            names[column] = feature.get("names", [])
    return names


def _named_class(number: Any, names: list[str]) -> Any:
    """-1 stands for no class."""
    if isinstance(number, list):
        return [_named_class(entry, names) for entry in number]
    return names[number] if isinstance(number, int) and 0 <= number < len(names) else None


def _parquet(file: DataFile) -> Iterator[tuple[dict[str, Any], pa.RecordBatch]]:
    source = pq.ParquetFile(file.stream(), buffer_size=BUFFER, pre_buffer=False)
    schema, done = source.schema_arrow, 0
    file.share = lambda: done / max(source.metadata.num_rows, 1)
    wanted = _wanted(schema, file)
    others = _stand_ins(schema, wanted)
    for batch in source.iter_batches(ROWS, columns=wanted, use_threads=False):
        done += len(batch)
        yield others, batch.replace_schema_metadata(schema.metadata)


def _arrow(file: DataFile) -> Iterator[tuple[dict[str, Any], pa.RecordBatch]]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if file.head.startswith(ARROW_FILE):
        source = pa.ipc.open_file(file.stream(), options=options)
        batches = map(source.get_batch, range(source.num_record_batches))
    else:
        batches = source = pa.ipc.open_stream(file.stream(), options=options)
    wanted = _wanted(source.schema, file)
    others = _stand_ins(source.schema, wanted)
    for batch in batches:
        for start in range(0, len(batch), ROWS):
            yield others, batch.select(wanted).slice(start, ROWS)


def _stored(value: Any, file: DataFile, depth: int, media: bool = False) -> Any:
    """With the bytes of media replaced by where they are kept. Some writers store text as bytes too."""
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
    if not media and b"\0" not in value:
        try:
            return value.decode()
        except UnicodeDecodeError:
            pass
    return file.keep(value)

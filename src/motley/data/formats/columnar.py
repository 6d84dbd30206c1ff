"""Parquet, and the Arrow files that the `datasets` library writes."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from motley.data import limits
from motley.data.formats.file import DataFile, Row
from motley.data.locations import looks_like_media
from motley.data.problems import BadSample
from motley.errors import first_line
from motley.recipe.columns import column_name

PARQUET, ARROW_FILE, ARROW_STREAM = MARKS = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
ROWS = 64  # in memory at once, with their media
BUFFER = 2**20


def recognises(file: DataFile) -> bool:
    return file.head.startswith(MARKS)


def rows(file: DataFile) -> Iterator[Row]:
    numbers = count(1)
    try:
        for others, batch in _parquet(file) if file.head.startswith(PARQUET) else _arrow(file):
            size = batch.nbytes // max(len(batch), 1)
            for values in batch.to_pylist():
                try:
                    value = others | _stored(values, file, 0)
                except BadSample as bad:
                    value = bad
                yield Row(f"row {next(numbers)}", value, size)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise file.error(f"is damaged or cut short: {first_line(error)}") from None


def _wanted(names: list[str], file: DataFile) -> list[str]:
    return [name for name in names if column_name(name) in file.columns] or names[:1]


def _sketch(first: pa.RecordBatch) -> dict[str, Any]:
    """All columns, empty but for a hint in those that seem to hold media."""
    columns = zip(first.schema.names, first.columns, strict=True)
    return {name: {"bytes": None} if _begins_with_media(column) else None for name, column in columns}


def _begins_with_media(column: pa.Array) -> bool:
    """Other types are not looked at, since a date may not convert."""
    kinds = (pa.types.is_string, pa.types.is_large_string, pa.types.is_binary, pa.types.is_nested)
    return any(kind(column.type) for kind in kinds) and looks_like_media(column[0].as_py())


def _parquet(file: DataFile) -> Iterator[tuple[dict[str, Any], pa.RecordBatch]]:
    source = pq.ParquetFile(file.stream(), buffer_size=BUFFER, pre_buffer=False)
    names, done = source.schema_arrow.names, 0
    file.share = lambda: done / max(source.metadata.num_rows, 1)
    others = next(map(_sketch, source.iter_batches(1, use_threads=False)), {})
    for batch in source.iter_batches(ROWS, columns=_wanted(names, file), use_threads=False):
        done += len(batch)
        yield others, batch


def _arrow(file: DataFile) -> Iterator[tuple[dict[str, Any], pa.RecordBatch]]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if file.head.startswith(ARROW_FILE):
        source = pa.ipc.open_file(file.stream(), options=options)
        batches = map(source.get_batch, range(source.num_record_batches))
    else:
        batches = source = pa.ipc.open_stream(file.stream(), options=options)
    names = source.schema.names
    for batch in batches:
        for start in range(0, len(batch), ROWS):
            yield _sketch(batch.slice(start, 1)), batch.select(_wanted(names, file)).slice(start, ROWS)


def _stored(value: Any, file: DataFile, depth: int, media: bool = False) -> Any:
    """With the bytes of media replaced by where they are kept. Some writers store text as bytes too."""
    if depth > limits.NESTING:
        raise BadSample("row too deep", limits.DEEP_ROW)
    if isinstance(value, dict):
        return {name: _stored(entry, file, depth + 1, name == "bytes") for name, entry in value.items()}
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

"""A data set's samples by number, memory-mapped from the tables that indexing wrote."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from motley.data.indexing import BATCH_ROWS, IndexedFile
from motley.data.sample import Item, Sample
from motley.schedule.sizes import Sizes, ragged_range


class Index:
    def __init__(self, files: Sequence[IndexedFile]) -> None:
        self.files = tuple(files)
        self._tables = [pa.ipc.open_file(pa.memory_map(str(file.table))) for file in files]
        tables = [reader.read_all() for reader in self._tables]
        self._starts = np.cumsum([0, *map(len, tables)])
        self._whole = pa.concat_tables(tables)

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.files,)

    def __len__(self) -> int:
        return len(self._whole)

    @cached_property
    def tokens(self) -> np.ndarray:
        return self._whole["tokens"].to_numpy()

    @cached_property
    def supervised(self) -> np.ndarray:
        return self._whole["supervised"].to_numpy()

    def digests(self) -> np.ndarray:
        return self._whole["digest"].to_numpy()

    def with_items(self) -> np.ndarray:
        """The numbers of the samples that have media."""
        return np.flatnonzero(np.diff(self._items[0]))

    def bad_count(self) -> int:
        return sum(file.findings.bad() for file in self.files)

    def skipped(self) -> Iterator[tuple[str, str]]:
        """The rows that indexing left out: their places, and why."""
        return ((f"{file.source}, line {line}", why) for file in self.files for line, _, why in file.findings.skipped)

    @cached_property
    def _items(self) -> tuple[np.ndarray, ...]:
        """Where each sample's items start; then every item's encoder, position and rows."""
        chunks = self._whole["items"].chunks
        starts = np.concatenate([[0], *(chunk.value_lengths().to_numpy() for chunk in chunks)]).cumsum()
        fields = ([chunk.flatten().field(name).to_numpy() for chunk in chunks] for name in Item._fields[:3])
        return starts, *map(np.concatenate, fields)

    @property
    def item_count(self) -> int:
        return int(self._items[0][-1])

    def sizes(self, numbers: np.ndarray) -> Sizes:
        starts, *fields = self._items
        counts = starts[numbers + 1] - starts[numbers]
        items = np.repeat(starts[numbers], counts) + ragged_range(counts)
        columns = (self.tokens[numbers], self.supervised[numbers], np.repeat(np.arange(len(numbers)), counts))
        return Sizes(*(column.astype(np.int64) for column in (*columns, *(field[items] for field in fields))))

    def _find(self, number: int) -> tuple[IndexedFile, pa.RecordBatch, int]:
        file = int(np.searchsorted(self._starts, number, side="right")) - 1
        batch, row = divmod(int(number - self._starts[file]), BATCH_ROWS)
        return self.files[file], self._tables[file].get_batch(batch), row

    def tokens_of(self, number: int) -> tuple[np.ndarray, list[list[int]]]:
        """A sample's ids, and the spans of its answers."""
        _, batch, row = self._find(number)
        return batch["ids"][row].values.to_numpy(), batch["answers"][row].as_py()

    def items_of(self, number: int) -> list[Item]:
        _, batch, row = self._find(number)
        return [Item(**item) for item in batch["items"][row].as_py()]

    def sample(self, number: int) -> Sample:
        (ids, answers), (_, batch, row) = self.tokens_of(number), self._find(number)
        spans = [(start, stop) for start, stop in answers]
        return Sample(ids.tolist(), spans, self.items_of(number), batch["truncated"][row].as_py())

    def place(self, number: int) -> str:
        """`data/train.jsonl, line 7`."""
        file, batch, row = self._find(number)
        return f"{file.source}, line {batch['line'][row].as_py()}"

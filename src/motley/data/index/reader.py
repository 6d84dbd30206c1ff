"""A data set's samples by number, memory-mapped from the tables that indexing wrote."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from motley.data.index.indexer import IndexedFile
from motley.data.index.records import SCHEMA
from motley.data.sample import Item, Sample
from motley.schedule.sizes import Sizes, ragged_range


class Index:
    def __init__(self, files: Sequence[IndexedFile], sets: Sequence[tuple[int, float]] = ()) -> None:
        """In a mixture, `sets` holds each data set's count of files and its weight."""
        self.files, self.sets = tuple(files), tuple(sets)
        self._batches: list[tuple[IndexedFile, pa.RecordBatch]] = []
        self.lengths: list[int] = []  # of each file
        for file in files:
            with pa.memory_map(str(file.table)) as mapped:  # the mapping outlives the descriptor, of which few exist
                table = pa.ipc.open_file(mapped).read_all()
            self._batches += [(file, batch) for batch in table.to_batches() if len(batch)]
            self.lengths.append(len(table))
        self._starts = np.cumsum([0, *(len(batch) for _, batch in self._batches)])
        self._whole = pa.Table.from_batches([batch for _, batch in self._batches], SCHEMA)

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.files, self.sets)

    def __len__(self) -> int:
        return len(self._whole)

    @property
    def mixture(self) -> tuple[tuple[int, float], ...]:
        """Each data set's count of samples and its weight; empty if the files are read as one."""
        ends = np.cumsum([0, *(files for files, _ in self.sets)])
        return tuple((sum(self.lengths[ends[at] : ends[at + 1]]), weight) for at, (_, weight) in enumerate(self.sets))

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

    def count(self, what: str) -> int:
        """One of the findings' counts, over all files."""
        return sum(file.findings.count(what) for file in self.files)

    def bad_count(self) -> int:
        return sum(file.findings.bad() for file in self.files)

    def skipped(self) -> Iterator[tuple[str, str]]:
        """The rows that indexing left out: their places, and why."""
        return ((f"{file.source}, {place}", why) for file in self.files for place, _, why in file.findings.skipped)

    @cached_property
    def _items(self) -> tuple[np.ndarray, ...]:
        """Where each sample's items start; then every item's encoder, position and rows."""
        chunks = self._whole["items"].chunks
        starts = np.concatenate([[0], *(chunk.value_lengths().to_numpy() for chunk in chunks)]).cumsum()
        fields = ([chunk.flatten().field(name).to_numpy() for chunk in chunks] for name in Item._fields[:3])
        return starts, *map(np.concatenate, fields)

    def sizes(self, numbers: np.ndarray) -> Sizes:
        starts, *fields = self._items
        counts = starts[numbers + 1] - starts[numbers]
        items = np.repeat(starts[numbers], counts) + ragged_range(counts)
        columns = (self.tokens[numbers], self.supervised[numbers], np.repeat(np.arange(len(numbers)), counts))
        return Sizes(*(column.astype(np.int64) for column in (*columns, *(field[items] for field in fields))))

    def _find(self, number: int) -> tuple[IndexedFile, pa.RecordBatch, int]:
        at = int(np.searchsorted(self._starts, number, side="right")) - 1
        return *self._batches[at], int(number - self._starts[at])

    def tokens_of(self, number: int) -> tuple[np.ndarray, list[list[int]]]:
        """A sample's ids, and the spans of its answers."""
        _, batch, row = self._find(number)
        return batch["ids"][row].values.to_numpy(), batch["answers"][row].as_py()

    def items_of(self, number: int) -> list[Item]:
        _, batch, row = self._find(number)
        return [Item(**item) for item in batch["items"][row].as_py()]

    def sample(self, number: int) -> Sample:
        ids, answers = self.tokens_of(number)
        _, batch, row = self._find(number)
        spans = [(start, stop) for start, stop in answers]
        truncated, plain = (batch[name][row].as_py() for name in ("truncated", "plain"))
        return Sample(ids.tolist(), spans, self.items_of(number), truncated, plain)

    def place(self, number: int) -> str:
        """`data/train.jsonl, line 7`."""
        file, batch, row = self._find(number)
        return f"{file.source}, {batch['place'][row].as_py()}"

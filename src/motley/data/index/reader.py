"""A data set's samples by number, memory-mapped from the tables that indexing wrote."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from motley.data.index import notes
from motley.data.index.cache import mark_in_use
from motley.data.index.indexer import IndexedFile
from motley.data.index.records import SCHEMA
from motley.data.media.modalities import MODALITIES
from motley.data.sample import Item, Sample
from motley.schedule.sizes import Sizes, ragged_range


class _ItemColumns(NamedTuple):
    starts: np.ndarray  # [samples + 1]: where each sample's items start in the others
    encoder: np.ndarray  # [items]
    position: np.ndarray
    rows: np.ndarray
    medium: np.ndarray


class Split(NamedTuple):
    """One side of data that is split in two."""

    held_out: np.ndarray  # the numbers of those samples among all of the files', rising
    is_held_out: bool  # which side


class StoredValues(Protocol):
    """Values for samples' supervised tokens that are kept apart from the data, such as another model's scores."""

    def values_of(self, number: int) -> dict[str, np.ndarray]: ...


class Index:
    def __init__(
        self,
        files: Sequence[IndexedFile],
        sets: Sequence[tuple[int, float]] = (),
        split: Split | None = None,
        stored: StoredValues | None = None,
    ) -> None:
        """In a mixture, `sets` holds each data set's count of files and its weight."""
        self.files = tuple(files)
        self.sets = tuple(sets)
        self.split = split
        self.stored = stored
        self._batches: list[tuple[IndexedFile, pa.RecordBatch]] = []
        file_starts = [0]
        for file in files:
            table = self._read(file)
            self._batches += [(file, batch) for batch in table.to_batches() if len(batch)]
            file_starts.append(file_starts[-1] + len(table))
        self._batch_starts = np.cumsum([0, *(len(batch) for _, batch in self._batches)])
        self._table = pa.Table.from_batches([batch for _, batch in self._batches], SCHEMA)

        self._chosen: np.ndarray | None = None  # each sample's number in the table, unless all are taken
        if split:
            self._chosen = (
                split.held_out if split.is_held_out else np.delete(np.arange(file_starts[-1]), split.held_out)
            )
            file_starts = np.searchsorted(self._chosen, file_starts).tolist()
        self.lengths: list[int] = np.diff(file_starts).tolist()  # of each file

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.files, self.sets, self.split, self.stored)

    def _read(self, file: IndexedFile) -> pa.Table:
        with pa.memory_map(str(file.table)) as mapped:  # the mapping outlives the descriptor, of which few exist
            mark_in_use(mapped.fileno())
            return pa.ipc.open_file(mapped).read_all()

    def with_stored(self, stored: StoredValues) -> "Index":
        return Index(self.files, self.sets, self.split, stored)

    def __len__(self) -> int:
        return len(self._table if self._chosen is None else self._chosen)

    def _column(self, name: str) -> np.ndarray:
        values = self._table[name].to_numpy()
        return values if self._chosen is None else values[self._chosen]

    @property
    def mixture(self) -> tuple[tuple[int, float], ...]:
        """Each data set's count of samples and its weight; empty if the files are read as one."""
        lengths = iter(self.lengths)
        return tuple((sum(islice(lengths, file_count)), weight) for file_count, weight in self.sets)

    @cached_property
    def tokens(self) -> np.ndarray:
        return self._column("tokens")

    @cached_property
    def supervised(self) -> np.ndarray:
        return self._column("supervised")

    @cached_property
    def rejected_starts(self) -> np.ndarray:
        """Where the second sequence of each pair begins; 0 for a sample that is one sequence."""
        return self._column("rejected_start")

    def load_sizes(self) -> None:
        """Builds the arrays that `sizes` reads, each of which is as long as the data set."""
        _ = self.tokens, self.supervised, self.rejected_starts, self._items

    def digests(self) -> np.ndarray:
        return self._column("digest")

    def content_digests(self) -> np.ndarray:
        return self._column("content_digest")

    def rows(self) -> np.ndarray:
        """The number of each sample's row in its file."""
        return self._column("row")

    def with_items(self) -> np.ndarray:
        """The numbers of the samples that have media."""
        return np.flatnonzero(np.diff(self._items.starts))

    def count(self, what: str) -> int:
        """One of the findings' counts, over all files. Media and truncated samples count for their side of a split."""
        if self.split and what in MODALITIES:
            return len(np.unique(self._medium_numbers()[self._is_of_kind(what)]))
        if self.split and what == notes.TRUNCATED:
            return int(self._column("truncated").sum())
        return sum(file.findings.count(what) for file in self.files)

    def bad_count(self) -> int:
        return sum(file.findings.bad() for file in self.files)

    def skipped(self) -> Iterator[tuple[str, str]]:
        """The rows that indexing left out: their places, and why."""
        for file in self.files:
            for _, place, _, message in file.findings.skipped:
                yield f"{file.source}, {place}", message

    @cached_property
    def _item_chunks(self) -> list[pa.ListArray]:
        items = self._table["items"]
        if self._chosen is None:
            return items.chunks
        # Locations may hold whole files, so they are left behind before any item is copied.
        bounds = np.searchsorted(self._chosen, self._batch_starts)
        return [
            _without_locations(chunk).take(self._chosen[start:stop] - first)
            for chunk, first, start, stop in zip(items.chunks, self._batch_starts, bounds, bounds[1:], strict=False)
        ]

    @cached_property
    def _items(self) -> _ItemColumns:
        chunks = self._item_chunks

        def column(name: str) -> np.ndarray:
            return np.concatenate([chunk.flatten().field(name).to_numpy() for chunk in chunks])

        counts = np.concatenate([[0], *(chunk.value_lengths().to_numpy() for chunk in chunks)])
        return _ItemColumns(counts.cumsum(), column("encoder"), column("position"), column("rows"), column("medium"))

    def _is_of_kind(self, kind: str) -> np.ndarray:
        """[items]."""
        kinds = (chunk.flatten().field("kind") for chunk in self._item_chunks)
        return np.concatenate([pc.equal(chunk, kind).to_numpy(zero_copy_only=False) for chunk in kinds])

    def _medium_numbers(self) -> np.ndarray:
        """[items]: a number that only the items of one medium share. No sample has more media than items."""
        items = self._items
        return np.repeat(items.starts[:-1], np.diff(items.starts)) + items.medium

    def media_rows(self, encoder: int, kind: str) -> np.ndarray:
        """The tokens that this encoder's features take, for each medium of this kind."""
        items = self._items
        chosen = self._is_of_kind(kind) & (items.encoder == encoder)
        rows = np.bincount(self._medium_numbers()[chosen], items.rows[chosen]).astype(np.int64)
        return rows[rows > 0]

    def sizes(self, numbers: np.ndarray) -> Sizes:
        """All that planning needs to know of these samples."""
        items = self._items
        counts = items.starts[numbers + 1] - items.starts[numbers]
        chosen = np.repeat(items.starts[numbers], counts) + ragged_range(counts)
        item_sample = np.repeat(np.arange(len(numbers)), counts)
        of_samples = (self.tokens[numbers], self.supervised[numbers])
        of_items = (
            item_sample,
            items.encoder[chosen],
            items.position[chosen],
            items.rows[chosen],
            items.medium[chosen],
        )
        return Sizes(*(column.astype(np.int64) for column in (*of_samples, *of_items, self.rejected_starts[numbers])))

    def _find(self, number: int) -> tuple[IndexedFile, pa.RecordBatch, int]:
        """A sample's file, its batch, and its row in that."""
        if self._chosen is not None:
            number = self._chosen[number]
        batch_number = int(np.searchsorted(self._batch_starts, number, side="right")) - 1
        file, batch = self._batches[batch_number]
        return file, batch, int(number - self._batch_starts[batch_number])

    def tokens_of(self, number: int) -> tuple[np.ndarray, list[list[int]]]:
        """A sample's ids, and the spans of its answers."""
        _, batch, row = self._find(number)
        return batch["ids"][row].values.to_numpy(), batch["answers"][row].as_py()

    def sequence_lengths(self, number: int) -> list[int]:
        """One, or two for a pair."""
        length, rejected_start = int(self.tokens[number]), int(self.rejected_starts[number])
        return [rejected_start, length - rejected_start] if rejected_start else [length]

    def values_of(self, number: int) -> dict[str, np.ndarray]:
        """What a sample carries for an objective, each [supervised tokens, ...]."""
        _, batch, row = self._find(number)
        values = {name: np.array(numbers, dtype=np.float32) for name, numbers in batch["values"][row].as_py()}
        return values | self.stored.values_of(number) if self.stored else values

    def items_of(self, number: int) -> list[Item]:
        _, batch, row = self._find(number)
        items: list[Item] = []
        for fields in batch["items"][row].as_py():
            if fields["location"] is None:  # a later piece of the same medium
                fields["location"] = items[-1].location
            items.append(_item(fields))
        return items

    def sample(self, number: int) -> Sample:
        ids, answers = self.tokens_of(number)
        _, batch, row = self._find(number)
        spans = [(start, stop) for start, stop in answers]
        truncated = batch["truncated"][row].as_py()
        plain = batch["plain"][row].as_py()
        return Sample(ids.tolist(), spans, self.items_of(number), truncated, plain, int(self.rejected_starts[number]))

    def place(self, number: int) -> str:
        """Where a sample came from, as in `data/train.jsonl, line 7`."""
        file, batch, row = self._find(number)
        return f"{file.source}, {batch['place'][row].as_py()}"


def _without_locations(chunk: pa.ListArray) -> pa.ListArray:
    """The fields of items that planning and counting read."""
    names = ["encoder", "position", "rows", "medium", "kind"]
    fields = pa.StructArray.from_arrays([chunk.values.field(name) for name in names], names)
    return pa.ListArray.from_arrays(chunk.offsets, fields)


def _item(fields: dict[str, Any]) -> Item:
    """Arrow has lists where an item has tuples."""
    return Item(**fields)._replace(patches=tuple(fields["patches"]), frames=tuple(fields["frames"]))

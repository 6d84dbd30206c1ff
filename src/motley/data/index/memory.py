"""Samples that a program holds in memory, as an index that steps can be planned from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from motley.data.index.indexer import IndexedFile
from motley.data.index.reader import Index
from motley.data.index.records import SCHEMA, Findings, record_of
from motley.data.problems import BadSample
from motley.data.sample import Sample
from motley.errors import MotleyError

_NO_FILE = IndexedFile(Path("samples"), Path(), Findings())


class MemoryIndex(Index):
    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples = list(samples)
        super().__init__([_NO_FILE])

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryIndex, (self._samples,)

    def _read(self, file: IndexedFile) -> pa.Table:
        records = []
        for number, sample in enumerate(self._samples):
            try:
                _check_answers(sample)
                records.append(record_of(sample.with_values(sample.values), number, f"number {number}", Path()))
            except BadSample as bad:
                raise MotleyError(f"samples, number {number}: {bad}") from None
        if not records:
            raise MotleyError("samples: there are none")
        return pa.Table.from_pylist(records, SCHEMA)


def _check_answers(sample: Sample) -> None:
    earliest = 1  # nothing predicts the first token
    for start, stop in sample.answers:
        if not earliest <= start < stop <= len(sample.ids):
            detail = f"{sample.answers} are not spans in rising order, after the first of {len(sample.ids)} tokens"
            raise BadSample("wrong answers", detail)
        earliest = stop

"""Holding out a share of the training data.

Which rows are held out follows from the seed and from how many rows each data set has. So recipes with other models,
templates or lengths hold out the same rows.
"""

import math
from collections.abc import Sequence
from itertools import islice

import numpy as np

from motley.data.index import notes
from motley.data.index.reader import Index, Split
from motley.data.order import permuted
from motley.data.sources.files import is_prose_name


def split(whole: Index, files_by_set: Sequence[int], share: float, seed: int) -> tuple[Index, Index]:
    """The samples to train on, and the held-out ones. `files_by_set` has each data set's count of files."""
    files = iter(_rows_by_file(whole))
    is_held_out = []
    for set_number, file_count in enumerate(files_by_set):
        rows, row_count = _joined(list(islice(files, file_count)))
        wanted = min(math.ceil(round(share * row_count, 6)), row_count - 1)
        (key,) = np.random.SeedSequence([seed, set_number]).generate_state(1, np.uint64)
        is_held_out.append(permuted(rows, row_count, np.full(len(rows), key)) < wanted)
    held_out = np.flatnonzero(np.concatenate(is_held_out))
    training = Index(whole.files, whole.sets, Split(held_out, is_held_out=False))
    return training, Index(whole.files, split=Split(held_out, is_held_out=True))


def _rows_by_file(index: Index) -> list[tuple[np.ndarray, int]]:
    """For each file: the row of each sample, and its count of rows. In one long text, each sample counts as a row."""
    by_file = []
    for file, rows in zip(index.files, np.split(index.rows(), np.cumsum(index.lengths)[:-1]), strict=True):
        if is_prose_name(file.source) and len(rows) > file.findings.count(notes.ROWS):
            by_file.append((np.arange(len(rows)), len(rows)))
        else:
            by_file.append((rows, file.findings.count(notes.ROWS)))
    return by_file


def _joined(files: list[tuple[np.ndarray, int]]) -> tuple[np.ndarray, int]:
    """The same for several files as one."""
    joined = []
    row_count = 0
    for rows, count in files:
        joined.append(row_count + rows)
        row_count += count
    return np.concatenate(joined), row_count

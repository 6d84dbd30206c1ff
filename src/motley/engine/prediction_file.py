"""The file that `generate`, `eval` and `score` write. A command that is stopped goes on from the lines that it left."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from motley import durable
from motley.data.index.reader import Index
from motley.engine.predictions import DataRow, Line, as_json, rows_in_order
from motley.errors import MotleyError
from motley.output_files import check_replaceable
from motley.paths import local_path

SIGNATURE = '{"prediction": '  # each line begins so, by which an earlier file is known and may be replaced


@dataclass
class Kept:
    """How much of the data has its lines already, counted from its start."""

    rows: int = 0
    samples: int = 0
    size: int = 0  # of those lines, in bytes


class PredictionFile:
    """Lines go to `FILE.partial` as they come, which becomes `FILE` once it is whole.

    Until then, a hidden file beside it holds a stamp for each row, of all that its line depends on.
    """

    def __init__(self, output: str | os.PathLike[str], data: Index, signature: str = SIGNATURE) -> None:
        """Refuses a file that is not to be written, before any work is done."""
        self.file = local_path("--output", output)
        if self.file.exists() and not self.file.is_file():
            raise MotleyError(f"--output: {self.file} is no plain file; name one, such as predictions.jsonl")
        self.partial = self.file.with_name(f"{self.file.name}.partial")
        self._stamps_file = self.file.with_name(f".{self.file.name}.stamps")
        self._data = data
        self._stamps = np.empty(0, dtype=np.uint64)
        self._kept = Kept()
        for file in (self.file, self.partial):
            if file.exists() and any(file.samefile(indexed.source) for indexed in data.files):
                raise MotleyError(f"--output: {file} is the data itself, and would be overwritten; name another file")
            check_replaceable("--output", file, signature)
        with self._named_errors():
            self.file.parent.mkdir(parents=True, exist_ok=True)
            if not self.partial.exists():  # to see that it can be written
                self.partial.touch()
                self.partial.unlink()

    def resume(self, stamps: np.ndarray, skips: bool) -> Kept:
        """Keeps an earlier command's lines, up to the first that is cut short or whose row has another stamp now.

        Unless this command `skips` bad rows too, it also tries again from the first with bad media.
        """
        self._stamps = stamps
        if not (self.partial.exists() and self._stamps_file.exists()):
            return self._kept
        with self._named_errors(), self.partial.open("rb") as texts:
            stored = self._stamps_file.read_bytes()
            stored_stamps = np.frombuffer(stored, dtype=np.uint64, count=len(stored) // stamps.itemsize)
            rows = rows_in_order(self._data, len(self._data))
            for row, text, stamp, stored_stamp in zip(rows, texts, stamps, stored_stamps, strict=False):
                if stamp != stored_stamp or not _is_line_of(row, text, skips):
                    break
                self._kept.rows += 1
                self._kept.samples += len(row.samples)
                self._kept.size += len(text)
        return self._kept

    def write(self, lines: Iterable[Line]) -> None:
        """These follow the lines that are kept."""
        lines = iter(lines)
        first = list(islice(lines, 1))  # a failure before there is one spares an earlier partial file
        with self._named_errors():
            self._drop_lines_not_kept()
            durable.replace(self._stamps_file, self._stamps.tobytes())
            stream = self.partial.open("a", buffering=1, encoding="utf-8")  # a killed job leaves all its lines
        try:
            for line in chain(first, lines):
                with self._named_errors():
                    stream.write(as_json(line) + "\n")
        finally:
            with self._named_errors():  # on a full disk, closing fails as the last write did
                stream.close()
        with self._named_errors():
            durable.sync(self.partial)
            self.partial.replace(self.file)
            self._stamps_file.unlink()

    def read(self) -> list[Line]:
        with self.file.open("rb") as texts:
            return [json.loads(text) for text in texts]

    def _drop_lines_not_kept(self) -> None:
        """They must be gone from the disk before the stamps are replaced, which would vouch for them."""
        self.partial.touch()
        os.truncate(self.partial, self._kept.size)
        durable.sync(self.partial)

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MotleyError(f"--output: cannot write {self.file}: {error.strerror}") from None


def _is_line_of(row: DataRow, text: bytes, skips: bool) -> bool:
    try:
        line = json.loads(text)
    except ValueError:
        return False
    if not text.endswith(b"\n") or not isinstance(line, dict):
        return False
    has_bad_media = bool(row.samples) and "skipped" in line
    return line.get("place") == row.place and (skips or not has_bad_media)

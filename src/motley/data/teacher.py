"""A teacher's scores, as `motley score --top-k` wrote them. Only their places in the files are held in memory."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from motley.data.index.reader import Index
from motley.data.text.chat import Chat
from motley.errors import MotleyError, counted
from motley.objectives.scoring import TOKENS, TOP_IDS, TOP_LOGPROBS

KEY = "objective.scores"
VOCABULARY = "vocabulary"  # of a line: see `vocabulary_digest`
SAMPLES = "samples"  # of a line: for each sample that its row gave, its content's digest and its count of tokens


def vocabulary_digest(chat: Chat) -> str:
    """The same for two models only if each token id means the same to both."""
    entries = sorted(chat.tokenizer.get_vocab().items())
    return hashlib.sha256(ascii(entries).encode()).hexdigest()[:16]


def content_names(index: Index) -> list[str]:
    """Each sample's `content_digest` as text, since JSON's readers may round so large a number."""
    return [f"{digest:016x}" for digest in index.content_digests().astype(np.uint64).tolist()]


class _Place(NamedTuple):
    """Of one sample's scores."""

    file: int
    offset: int  # of its line, in bytes
    start: int  # among the line's tokens
    stop: int
    digest: int  # of the line


@dataclass(frozen=True)
class TeacherScores:
    """Of one index's samples."""

    files: tuple[str, ...]
    places: np.ndarray  # [samples, the fields of `_Place`]

    def digests(self) -> np.ndarray:
        return np.ascontiguousarray(self.places[:, -1])

    def values_of(self, number: int) -> dict[str, np.ndarray]:
        place = _Place(*self.places[number].tolist())
        file = self.files[place.file]
        try:
            with open(file, "rb") as stream:
                stream.seek(place.offset)
                text = stream.readline()
        except OSError as error:
            raise _unreadable(file, error) from None
        if _digest(text) != place.digest:
            raise MotleyError(f"{KEY}: {file} has changed since the run started")
        return {name: values[place.start : place.stop] for name, values in _arrays(json.loads(text)).items()}


class Teacher:
    """Scores are matched with samples by content, so their order and their files' names do not matter."""

    def __init__(self, files: Sequence[str], chat: Chat, vocabulary: int) -> None:
        """`chat` and `vocabulary` are the student's."""
        self._files = tuple(files)
        self._vocabulary = vocabulary
        self._vocabulary_digest = vocabulary_digest(chat)
        self._top_k: int | None = None
        self._places: dict[str, _Place] = {}
        for number, file in enumerate(self._files):
            try:
                self._places.update(self._read(number, file))
            except OSError as error:
                raise _unreadable(file, error) from None

    def attached_to(self, index: Index) -> Index:
        names = content_names(index)
        missing = [number for number, name in enumerate(names) if name not in self._places]
        if missing:
            raise MotleyError(
                f"{KEY}: there are none for {counted(len(missing), 'sample')} of {len(index):,}, first for "
                f"{index.place(missing[0])}. They belong to other data, or the teacher skipped that row, cut it or "
                "learns other tokens of it. Score this data with `motley score --top-k`, and list every file of scores"
            )
        places = np.array([self._places[name] for name in names], dtype=np.int64)
        return index.with_stored(TeacherScores(self._files, places))

    def _read(self, file_number: int, file: str) -> Iterator[tuple[str, _Place]]:
        offset = 0
        with open(file, "rb") as stream:
            for line_number, text in enumerate(stream, start=1):
                where = f"{KEY}: {file}, line {line_number}"
                try:
                    samples = self._samples_in(json.loads(text), where) if text.strip() else []
                except (ValueError, KeyError, TypeError, OverflowError):
                    raise MotleyError(f"{where}: is not as `motley score` writes it") from None
                start = 0
                for name, count in samples:
                    yield name, _Place(file_number, offset, start, start + count, _digest(text))
                    start += count
                offset += len(text)

    def _samples_in(self, line: dict[str, Any], where: str) -> list[tuple[str, int]]:
        if line[VOCABULARY] != self._vocabulary_digest:
            raise MotleyError(f"{where}: the teacher has another vocabulary than llm.model; choose one with the same")
        if "skipped" in line:
            return []
        if TOP_IDS not in line:
            raise MotleyError(f"{where}: has no `{TOP_IDS}`; score the data again with --top-k")
        samples = [(str(name), int(count)) for name, count in line[SAMPLES]]
        arrays = _arrays(line)
        tokens, top_k = arrays[TOP_IDS].shape
        is_whole = arrays[TOP_LOGPROBS].shape == (tokens, top_k) and np.isfinite(arrays[TOP_LOGPROBS]).all()
        if not is_whole or not tokens == len(arrays[TOKENS]) == sum(count for _, count in samples):
            raise ValueError
        if self._top_k not in (None, top_k):
            raise MotleyError(f"{where}: has a top {top_k}, but earlier lines a top {self._top_k}; use one --top-k")
        self._top_k = top_k
        if not 0 <= arrays[TOP_IDS].min() <= arrays[TOP_IDS].max() < self._vocabulary:
            raise MotleyError(f"{where}: names a token beyond the {self._vocabulary:,} that llm.model has")
        return samples


def _arrays(line: dict[str, Any]) -> dict[str, np.ndarray]:
    types = {TOKENS: np.int64, TOP_IDS: np.int64, TOP_LOGPROBS: np.float32}
    return {name: np.array(line[name], dtype=dtype) for name, dtype in types.items()}


def _digest(line: bytes) -> int:
    """Without its last key, `place`, which changes when the data is moved."""
    scores = line.partition(b', "place": ')[0]
    return int.from_bytes(hashlib.blake2b(scores, digest_size=8).digest(), signed=True)


def _unreadable(file: str, error: OSError) -> MotleyError:
    return MotleyError(f"{KEY}: cannot read {file}: {error.strerror}")

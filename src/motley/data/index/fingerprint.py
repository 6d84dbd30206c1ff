"""What a run remembers of its data, to notice an edit before it resumes."""

import hashlib
import io
import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import safetensors.numpy

from motley.data.index.reader import Index
from motley.data.media.locations import opened, parts_of
from motley.data.teacher import TeacherScores
from motley.errors import counted

WATCHED = 4096  # samples whose media files are looked at; for all of a large data set that would take hours
WATCHED_BYTES = 2**16


@dataclass(frozen=True)
class Fingerprint:
    samples: np.ndarray  # each one's digest
    watched: np.ndarray  # numbers of samples, evenly spread
    media: np.ndarray  # a digest of each watched sample's files
    mixture: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))  # each data set's samples and share
    teacher: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # a digest of each sample's scores

    @staticmethod
    def of(index: Index) -> "Fingerprint":
        numbers = index.with_items()
        stride = max(math.ceil(len(numbers) / WATCHED), 1)
        watched = numbers[::stride].astype(np.int64)
        media = np.array([_media_digest(index, number) for number in watched], dtype=np.int64)
        return Fingerprint(np.array(index.digests()), watched, media, _shares(index), _teacher_digests(index))

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(vars(self))

    @staticmethod
    def from_bytes(content: bytes) -> "Fingerprint":
        return Fingerprint(**safetensors.numpy.load(content))

    def differences(self, index: Index, known_bad: Collection[int]) -> Iterator[str]:
        """How the index differs from this data. The files of samples that are known to be bad may have been mended."""
        shares = _shares(index)
        if self.mixture.shape != shares.shape or not np.allclose(self.mixture, shares, rtol=1e-12, atol=0):
            yield f"the mixture: {_described(self.mixture)} → {_described(shares)}"
        if not np.array_equal(self.samples, index.digests()):
            yield self._edit_of_samples(index)
            return
        if not np.array_equal(self.teacher, _teacher_digests(index)):
            yield "the teacher's scores in objective.scores changed"
        watched = zip(self.watched.tolist(), self.media.tolist(), strict=True)
        changed = [
            number for number, digest in watched if number not in known_bad and _media_digest(index, number) != digest
        ]
        if changed:
            yield f"the media of {counted(len(changed), 'sample')} changed, first at {index.place(changed[0])}"

    def _edit_of_samples(self, index: Index) -> str:
        before = self.samples
        now = index.digests()
        shared = min(len(before), len(now))
        differing = np.flatnonzero(before[:shared] != now[:shared])
        first = int(differing[0]) if len(differing) else shared
        added = int(np.isin(now, before, invert=True).sum())
        removed = int(np.isin(before, now, invert=True).sum())
        where = f"at {index.place(first)}" if first < len(now) else f"after {index.place(len(now) - 1)}"
        return (
            f"{len(before):,} → {counted(len(now), 'sample')}, with {added:,} new or edited and {removed:,} gone or "
            f"edited; as tokens, they first differ {where}"
        )


def _teacher_digests(index: Index) -> np.ndarray:
    return index.stored.digests() if isinstance(index.stored, TeacherScores) else np.zeros(0, np.int64)


def _shares(index: Index) -> np.ndarray:
    total = sum(weight for _, weight in index.mixture)
    return np.array([(size, weight / total) for size, weight in index.mixture], dtype=np.float64).reshape(-1, 2)


def _described(shares: np.ndarray) -> str:
    return ", ".join(f"{share:.4g} from {counted(int(size), 'sample')}" for size, share in shares) or "none"


def _media_digest(index: Index, number: int) -> int:
    """A hash of the size and the beginning of each of a sample's files. Of a list of frames, the ends stand for all."""
    digest = hashlib.blake2b(digest_size=8)
    media = map(parts_of, dict.fromkeys(item.location for item in index.items_of(number)))
    for location in dict.fromkeys(part for parts in media for part in (parts[0], parts[-1])):
        if not location.startswith("data:"):
            with suppress(OSError), opened(location) as file:
                beginning = file.read(WATCHED_BYTES)
                digest.update(b"%d " % file.seek(0, io.SEEK_END) + beginning)
    return int.from_bytes(digest.digest(), signed=True)

"""One encoder's cached features on disk. An entry is a file with an item's rows as they lie in memory, and a checksum.

Nothing is synced to the disk: what a crash leaves unfinished fails its checksum, and is a miss like any other.
"""

import uuid
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

CHECKSUM_BYTES = 4
ABOUT = "about.txt"


@dataclass(frozen=True)
class FeatureStore:
    folder: Path
    row_bytes: int
    about: str  # for whoever wonders which folders can go

    def read(self, key: str, rows: int) -> memoryview | None:
        """None unless the entry is there and whole."""
        size = rows * self.row_bytes
        try:
            with self._file(key).open("rb") as file:
                content = memoryview(file.read(size + CHECKSUM_BYTES + 1))
        except OSError:
            return None
        return content[:size] if content[size:] == self._checksum(key, content[:size]) else None

    def write(self, key: str, features: memoryview) -> None:
        _publish(self._file(key), (features, self._checksum(key, features)))

    def create(self) -> None:
        if not (self.folder / ABOUT).exists():
            _publish(self.folder / ABOUT, [f"{self.about}\n".encode(errors="replace")])

    def _file(self, key: str) -> Path:
        return self.folder / key[:2] / key[2:]

    def _checksum(self, key: str, features: memoryview) -> bytes:
        """It covers the keys too, so that an entry counts only in its own place."""
        return zlib.crc32(features, zlib.crc32(f"{self.folder.name}/{key}".encode())).to_bytes(CHECKSUM_BYTES)


def _publish(file: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """Other ranks and runs may be writing the same file, so each has a draft of its own."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("wb") as stream:
            stream.writelines(chunks)
        draft.replace(file)
    finally:
        with suppress(OSError):
            draft.unlink()

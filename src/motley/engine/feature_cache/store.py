"""One encoder's cached features on disk. An entry is a file with an item's rows as they lie in memory, and a checksum.

Nothing is synced to the disk: what a crash leaves unfinished fails its checksum, and is a miss like any other.
"""

import errno
import math
import shutil
import threading
import uuid
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from motley.engine.feature_cache.keys import as_bytes, item_key
from motley.engine.input.items import HostItems, Lookup, Placed, decode_items
from motley.errors import first_line
from motley.models.encoders.protocol import EncoderBlueprint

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


def look_up(
    placed: Placed, encoder: EncoderBlueprint, store: FeatureStore, fewest: int, failures: dict[int, str]
) -> HostItems:
    keys = [item_key(item, encoder) for _, item in placed]
    grids = [encoder.patches(item.width, item.height) for _, item in placed]
    entries = {at: store.read(key, math.prod(grids[at])) for at, key in enumerate(keys) if key}
    found = {at: entry for at, entry in entries.items() if entry is not None}
    features = np.frombuffer(bytearray().join(found.values()), dtype=np.uint8).reshape(-1, store.row_bytes)
    lookup = Lookup(placed, keys, list(found), features, [at for at in range(len(keys)) if at not in found], failures)
    grids = grids or [encoder.patches(*encoder.small_size())]  # a replica without items still runs its projector
    return HostItems(decode_misses(lookup, encoder, fewest), grids, lookup)


def decode_misses(lookup: Lookup, encoder: EncoderBlueprint, fewest: int) -> dict[str, Any]:
    """An item loses its key if it fails to decode, or if its file is no longer the one that the key was made from."""
    if not lookup.missed:
        return {}
    placed = [lookup.placed[at] for at in lookup.missed]
    items, intact = decode_items(placed, encoder, fewest, lookup.failures)
    for at, (_, item), decoded in zip(lookup.missed, placed, intact, strict=True):
        if not decoded or item_key(item, encoder) != lookup.keys[at]:
            lookup.keys[at] = None
    return items.arrays


BACKLOG_BYTES = 2**30


class Reserve(NamedTuple):
    """Room that the cache must leave on the disk of a run's folder."""

    run: Path
    bytes: int


class _Batch(NamedTuple):
    keys: Sequence[str | None]
    rows: list[int]
    features: Tensor  # on the host
    arrived: torch.cuda.Event | None


class FeatureWriter:
    def __init__(self, store: FeatureStore, reserve: Reserve, device: torch.device) -> None:
        self.store, self.reserve = store, reserve
        self.problem: str | None = None  # why it has stopped writing
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._queue: SimpleQueue[_Batch | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._taken = self._done = 0  # bytes. Each thread counts in one

    def add(self, keys: Sequence[str | None], rows: list[int], features: Tensor) -> None:
        """Items without a key are passed over. So are all while the disk lags: they are written when next met."""
        backlog = self._taken - self._done
        if self.problem or not any(keys) or (backlog and backlog + features.nbytes > BACKLOG_BYTES):
            return
        arrived = None
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
            features.record_stream(self._stream)
            with torch.cuda.stream(self._stream):
                features = features.to("cpu", non_blocking=True)
            arrived = self._stream.record_event(torch.cuda.Event(blocking=True))
        self._taken += features.nbytes
        self._queue.put(_Batch(keys, rows, features, arrived))
        if not self._thread:  # a daemon, as after a failure the device may never deliver
            self._thread = threading.Thread(target=self._serve, name="feature cache", daemon=True)
            self._thread.start()

    def wait(self) -> None:
        """Until all that was taken is written."""
        if self._thread:
            self._queue.put(None)
            self._thread.join()
            self._thread = None

    def _serve(self) -> None:
        if self._stream:
            torch.cuda.set_device(self._stream.device)
        while batch := self._queue.get():
            if batch.arrived:
                batch.arrived.synchronize()
            try:
                if not self.problem:
                    self._write(batch)
            except OSError as error:
                self.problem = error.strerror or first_line(error)
            self._done += batch.features.nbytes

    def _write(self, batch: _Batch) -> None:
        self.store.create()
        with suppress(FileNotFoundError):  # someone is clearing the cache
            self._check_room(batch.features.nbytes)
            for key, features in zip(batch.keys, batch.features.split(batch.rows), strict=True):
                if key and features.isfinite().all():  # a card's passing fault must not outlive its step
                    self.store.write(key, as_bytes(features))

    def _check_room(self, wanted: int) -> None:
        folder, (run, reserved) = self.store.folder, self.reserve
        shared = run.exists() and run.stat().st_dev == folder.stat().st_dev
        if shared and shutil.disk_usage(folder).free < wanted + reserved:
            raise OSError(errno.ENOSPC, f"the disk's last {reserved / 2**30:.1f} GiB are kept for {run}")

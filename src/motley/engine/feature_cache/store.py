"""One encoder's cached features on disk: the data workers read them, and a thread of the rank writes them.

An entry is a file with an item's rows as they lie in memory, and a checksum. Nothing is synced to the disk: what a
crash leaves unfinished fails its checksum, and is a miss like any other.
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

from motley.engine.feature_cache.folders import ABOUT
from motley.engine.feature_cache.keys import as_bytes, item_key
from motley.engine.input.items import Failures, HostItems, Lookup, Placed, decode_items
from motley.errors import first_line
from motley.models.encoders.protocol import EncoderBlueprint

CHECKSUM_BYTES = 4
BACKLOG_BYTES = 2**30  # of features that wait in host memory for the disk


@dataclass(frozen=True)
class FeatureStore:
    """The folder with one encoder's entries."""

    folder: Path
    row_bytes: int
    about: str  # for whoever wonders which folders can go

    def read(self, key: str, rows: int) -> memoryview | None:
        """An entry's features, or None unless it is there and whole."""
        size = rows * self.row_bytes
        try:
            with self._file(key).open("rb") as file:
                # Asking for one byte more shows up a file that is too long.
                content = memoryview(file.read(size + CHECKSUM_BYTES + 1))
        except OSError:
            return None
        features, checksum = content[:size], content[size:]
        return features if checksum == self._checksum(key, features) else None

    def write(self, key: str, features: memoryview) -> None:
        _write_atomically(self._file(key), [features, self._checksum(key, features)])

    def create(self) -> None:
        if not (self.folder / ABOUT).exists():
            _write_atomically(self.folder / ABOUT, [f"{self.about}\n".encode(errors="replace")])

    def _file(self, key: str) -> Path:
        return self.folder / key[:2] / key[2:]

    def _checksum(self, key: str, features: memoryview) -> bytes:
        """It covers the encoder's key and the item's too, so that an entry counts only in its own place."""
        of_keys = zlib.crc32(f"{self.folder.name}/{key}".encode())
        return zlib.crc32(features, of_keys).to_bytes(CHECKSUM_BYTES)


def _write_atomically(file: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """Other ranks and runs may be writing the same file, so each writes under a name of its own, and renames."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary = file.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with temporary.open("wb") as stream:
            stream.writelines(chunks)
        temporary.replace(file)
    finally:
        with suppress(OSError):
            temporary.unlink()


def look_up(
    placed: Placed, encoder: EncoderBlueprint, store: FeatureStore, fewest: int, failures: Failures
) -> HostItems:
    """What a data worker calls in place of `decode_items`: it reads the hits, and decodes only the misses."""
    keys = [item_key(item, encoder) for _, item in placed]
    grids = [item.patches for _, item in placed]
    hits: dict[int, memoryview] = {}
    misses = []
    for position, (key, grid) in enumerate(zip(keys, grids, strict=True)):
        entry = store.read(key, math.prod(grid)) if key else None
        if entry is None:
            misses.append(position)
        else:
            hits[position] = entry
    features = np.frombuffer(bytearray().join(hits.values()), dtype=np.uint8).reshape(-1, store.row_bytes)
    lookup = Lookup(placed=placed, keys=keys, found=list(hits), features=features, missed=misses, failures=failures)
    if not grids:  # a replica without items still runs its projector
        grids = [encoder.patches(*encoder.small_size())]
    return HostItems(decode_misses(lookup, encoder, fewest), grids, lookup)


def decode_misses(lookup: Lookup, encoder: EncoderBlueprint, fewest: int) -> dict[str, Any]:
    """The encoder's input for the items that the cache lacks.

    An item loses its key, and so is not stored, if it fails to decode or its file has changed since the key was made.
    """
    if not lookup.missed:
        return {}
    placed = [lookup.placed[position] for position in lookup.missed]
    items, intact = decode_items(placed, encoder, fewest, lookup.failures)
    for position, (_, item), is_intact in zip(lookup.missed, placed, intact, strict=True):
        if not is_intact or item_key(item, encoder) != lookup.keys[position]:
            lookup.keys[position] = None
    return items.arrays


class Reserve(NamedTuple):
    """Room that the cache must leave on the disk of a run's folder."""

    run: Path
    bytes: int


class _Batch(NamedTuple):
    """The features of one pass of the encoder, on their way to the disk."""

    keys: Sequence[str | None]
    rows: list[int]  # of each item
    features: Tensor  # [rows of all items, width], on the host
    arrived: torch.cuda.Event | None  # the end of their copy from the device


class FeatureWriter:
    """Copies features from the device and writes them in the background. A step waits for neither."""

    def __init__(self, store: FeatureStore, reserve: Reserve, device: torch.device) -> None:
        self.store = store
        self.reserve = reserve
        self.problem: str | None = None  # why it has stopped writing
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._queue: SimpleQueue[_Batch | None] = SimpleQueue()  # None ends the thread
        self._thread: threading.Thread | None = None
        # Each of the two threads counts in one of these, so they need no lock.
        self._queued_bytes = 0
        self._finished_bytes = 0

    def add(self, keys: Sequence[str | None], rows: list[int], features: Tensor) -> None:
        """Queues items for writing, apart from those without a key."""
        if self.problem or not any(keys):
            return
        backlog = self._queued_bytes - self._finished_bytes
        if backlog and backlog + features.nbytes > BACKLOG_BYTES:
            return  # the disk lags, so these items are written when they are next met
        arrived = None
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
            features.record_stream(self._stream)
            with torch.cuda.stream(self._stream):
                features = features.to("cpu", non_blocking=True)
            arrived = self._stream.record_event(torch.cuda.Event(blocking=True))
        self._queued_bytes += features.nbytes
        self._queue.put(_Batch(keys, rows, features, arrived))
        if not self._thread:  # a daemon, as after a failure the device may never deliver
            self._thread = threading.Thread(target=self._serve, name="feature cache", daemon=True)
            self._thread.start()

    def wait(self) -> None:
        """Returns once all that was queued is written."""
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
            self._finished_bytes += batch.features.nbytes

    def _write(self, batch: _Batch) -> None:
        self.store.create()
        with suppress(FileNotFoundError):  # someone is clearing the cache
            self._check_room(batch.features.nbytes)
            for key, features in zip(batch.keys, batch.features.split(batch.rows), strict=True):
                if key and features.isfinite().all():  # a card's passing fault must not outlive its step
                    self.store.write(key, as_bytes(features))

    def _check_room(self, wanted: int) -> None:
        run, reserved = self.reserve
        shares_disk_with_run = run.exists() and run.stat().st_dev == self.store.folder.stat().st_dev
        if shares_disk_with_run and shutil.disk_usage(self.store.folder).free < wanted + reserved:
            raise OSError(errno.ENOSPC, f"the disk's last {reserved / 2**30:.1f} GiB are kept for {run}")

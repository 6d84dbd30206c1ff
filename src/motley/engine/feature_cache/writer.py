"""Features on their way from the device to the disk. A step waits for neither."""

import errno
import shutil
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import torch
from torch import Tensor

from motley.engine.feature_cache.keys import as_bytes
from motley.engine.feature_cache.store import FeatureStore
from motley.errors import first_line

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

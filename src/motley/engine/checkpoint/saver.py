"""Writing checkpoints while training goes on.

Each rank's thread writes its own files into a draft: a hidden folder beside the checkpoints. The threads report through
the job's key-value store, since collectives belong to the main thread. The first rank's thread then commits the draft:
it adds the manifest, and gives the folder its name.
"""

import copy
import errno
import json
import shutil
import threading
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import CancelledError, Future
from pathlib import Path
from time import perf_counter
from types import TracebackType
from typing import Any, TypedDict, TypeVar

import torch
from torch import Tensor

from motley import durable
from motley.durable import Seal
from motley.engine.checkpoint.format import (
    MANIFEST,
    OPTIMIZER,
    WEIGHTS,
    Origin,
    Progress,
    folder_of,
    manifest_text,
    newest_first,
)
from motley.engine.checkpoint.pieces import Piece, write_pieces
from motley.engine.checkpoint.retention import RollingTimer, prune
from motley.engine.checkpoint.staging import StagingBuffers, host_has_room
from motley.engine.logging.journal import Journal
from motley.engine.logging.metrics import sync_logs
from motley.engine.logging.reporter import Reporter
from motley.engine.runtime.launch_info import for_a_thread
from motley.errors import MotleyError

FIRST_POLL = 0.02  # seconds between two looks at the store, which grow to the next figure
LONGEST_POLL = 1.0
GRACE = 3  # seconds that a failing job gives a save to finish
NO_SPACE = (errno.ENOSPC, errno.EDQUOT)

Result = TypeVar("Result")
State = Mapping[str, list[Piece]]  # a rank's pieces, under `WEIGHTS` and then `OPTIMIZER`


class CannotWrite(MotleyError):
    """The run's folder takes no more, so there is no use in trying to save."""


def cannot_write(run: Path, error: OSError) -> CannotWrite:
    """The error to show for a failed write into a run's folder: its cause, what is safe, and what to do."""
    if error.errno in NO_SPACE:
        cause = f"the disk that holds {run} is full"
        cure = "Free some space (train.keep_checkpoints takes less)"
    else:
        cause = f"cannot write to {run}: {error.strerror or error}"
        cure = "Mend that"
    folders = newest_first(run)
    safe = f"The last checkpoint, {folders[0]}, is whole" if folders else "There is no checkpoint yet"
    return CannotWrite(f"output: {cause}. {safe}. {cure}, then run the same command again")


class _RankReport(TypedDict):
    """What a rank tells the first about its share of a checkpoint."""

    files: dict[str, Seal]  # each one's size and checksum
    failure: tuple[int | None, str | None] | None  # an `OSError`'s number and text


class Saver:
    """Saves a run's checkpoints. All ranks make one and call it alike.

    As a context, it ends its threads' work on the way out.
    """

    def __init__(
        self, journal: Journal, state: State, frozen: Mapping[str, Origin], resumed: Progress | None, reporter: Reporter
    ) -> None:
        """`state` holds the live tensors, which training goes on changing in place."""
        self.journal = journal
        self.state = state
        self.frozen = frozen
        self.reporter = reporter
        self.run = journal.run
        self.world = journal.world
        self.settings = journal.job.recipe.train
        self.store = for_a_thread(self.world.store)
        self.timer = RollingTimer(self.settings.save_minutes)
        self._saved_step = resumed.step if resumed else None
        self._lock = threading.RLock()  # after a failure, another thread than the main one saves
        self._abandoned = threading.Event()
        self._writing: Future[Path] | None = None
        # The main stream may be stuck behind a collective when a failure calls for a save.
        self._stream = torch.cuda.Stream(self.world.device) if self.world.device.type == "cuda" else None
        self._staging: Future[StagingBuffers | None] | None = None
        if self.settings.save_every or self.settings.eval_every:  # pinning takes seconds, which the first steps hide
            self._staging = self._in_thread(self._allocate_staging)
        self.step_finished(resumed or Progress())

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._writing and isinstance(error, Exception):
            # A save needs all ranks, and one of the others may be gone.
            futures.wait([self._writing], timeout=GRACE if self.world.everyone.size > 1 else None)
        self._abandoned.set()
        under_way: list[Future[Any] | None] = [self._writing, self._staging]
        futures.wait([future for future in under_way if future], timeout=GRACE)

    def step_finished(self, progress: Progress) -> None:
        """Notes that the live tensors are this step's, once the device has done the work that it was given so far."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        self.finished = copy.deepcopy(progress)

    def wait_for_device(self) -> None:
        """Returns once this thread can copy from the device, whatever the main thread is waiting for."""
        on_device = [tensor for tensor in _tensors(self.state) if tensor.is_cuda]
        if self._stream and on_device:
            with torch.cuda.stream(self._stream):
                on_device[0].reshape(-1)[:1].cpu()

    def save(self, rolling: bool) -> float:
        """Saves the finished step, in the background if it can. Returns the seconds that training was held up."""
        started = perf_counter()
        if self._staging is None:
            self._staging = self._in_thread(self._allocate_staging)
        self._save(self._staging.result(), rolling)
        return perf_counter() - started

    def save_and_wait(self) -> None:
        """Saves the finished step straight from the device, unless it is saved already."""
        with self._lock:
            self._save(staging=None, rolling=False)
            self._wait()

    def check(self) -> None:
        """Reports a background save that has ended since the last call, or raises its error."""
        with self._lock:
            if self._writing and self._writing.done():
                self._wait()

    def _save(self, staging: StagingBuffers | None, rolling: bool) -> None:
        with self._lock:
            progress = self.finished
            if progress.step == self._saved_step:
                return
            self._wait()
            self._saved_step = progress.step
            self.world.watchdog.note("saving a checkpoint")
            self.timer.save_begins()
            self.journal.flush()
            # Before its first update, the optimizer has no state worth keeping.
            state = self.state if progress.updates else {WEIGHTS: self.state[WEIGHTS]}
            if staging:
                state = _staged(state, staging)
            self._writing = self._in_thread(lambda: self._write(progress, state, rolling))
            if not staging:  # the live tensors are being written, so they must not change meanwhile
                self._wait()

    def _wait(self) -> None:
        if self._writing:
            self.world.watchdog.note("waiting for a checkpoint to be written")
            folder = self._writing.result()
            self._writing = None
            self.reporter.note(f"Saved {folder}")

    def _allocate_staging(self) -> StagingBuffers | None:
        """None if saves are to wait for the disk: by choice, or because a copy would not fit in the host's memory."""
        tensors = _tensors(self.state)
        ranks_on_machine = self.world.watchdog.launch_info.local_size
        bytes_on_machine = ranks_on_machine * sum(tensor.nbytes for tensor in tensors)
        if self.settings.save_in_background and host_has_room(bytes_on_machine):
            return StagingBuffers(tensors)
        return None

    def _in_thread(self, work: Callable[[], Result]) -> Future[Result]:
        """Starts the work in a daemon thread. A pool's thread would keep the process from ending while a disk hangs."""
        future: Future[Result] = Future()

        def run() -> None:
            try:
                if self.world.device.type == "cuda":
                    torch.cuda.set_device(self.world.device)
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="motley-saver", daemon=True).start()
        return future

    def _write(self, progress: Progress, state: State, rolling: bool) -> Path:
        """The work of each rank's thread. Returns the checkpoint's folder, once the first rank has committed it."""
        folder = folder_of(self.run, progress.step)
        key = f"save/{progress.step}"
        report = self._write_files(durable.draft_of(folder), state)
        self.store.set(f"{key}/{self.world.rank}", json.dumps(report))
        if self.world.rank == 0:
            reports = [json.loads(self._pop(f"{key}/{rank}")) for rank in range(self.world.everyone.size)]
            self.store.set(key, self._commit(folder, progress, reports, rolling))
        problem = self._await(key)
        if problem:
            raise CannotWrite(problem)
        self.timer.save_ends()
        return folder

    def _write_files(self, draft: Path, state: State) -> _RankReport:
        report = _RankReport(files={}, failure=None)
        try:
            draft.mkdir(parents=True, exist_ok=True)
            for kind in (WEIGHTS, OPTIMIZER):
                stem = f"{kind}-{self.world.rank:05}"
                report["files"] |= write_pieces(draft, stem, state.get(kind, ()), self._abandoned, self._stream)
        except OSError as error:
            report["failure"] = (error.errno, error.strerror)
        return report

    def _await(self, key: str) -> str:
        """A value from the store, once it is there. It polls, since the store's own wait cannot be abandoned."""
        pause = FIRST_POLL
        while not self.store.check([key]):
            if self._abandoned.wait(pause):
                raise CancelledError
            pause = min(1.2 * pause, LONGEST_POLL)
        return self.store.get(key).decode()

    def _pop(self, key: str) -> str:
        value = self._await(key)
        self.store.delete_key(key)
        return value

    def _commit(self, folder: Path, progress: Progress, reports: list[_RankReport], rolling: bool) -> str:
        """Turns the draft into a checkpoint, and only then removes older ones. Returns what went wrong, if anything."""
        draft = durable.draft_of(folder)
        files: dict[str, Seal] = {}
        try:
            for report in reports:
                if report["failure"]:
                    raise OSError(*report["failure"])
                files |= report["files"]
            durable.replace(draft / MANIFEST, manifest_text(progress, self.frozen, files, rolling))
            sync_logs(self.run)
            draft.rename(folder)
            durable.sync(folder.parent)
            durable.sync(self.run)
            prune(self.run, self.settings.keep_checkpoints)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            return str(cannot_write(self.run, error))
        return ""


def _tensors(state: State) -> list[Tensor]:
    return [tensor for pieces in state.values() for _, _, tensor in pieces]


def _staged(state: State, staging: StagingBuffers) -> State:
    """The same pieces, with copies in host memory in place of the live tensors."""
    copies = iter(staging.copy(_tensors(state)))
    staged = {}
    for kind, pieces in state.items():
        staged[kind] = [(name, box, next(copies)) for name, box, _ in pieces]
    return staged

"""Writing checkpoints while training goes on.

Each rank's thread writes its own files into a draft folder. The threads report through the job's key-value store, since
collectives belong to the main thread. The first rank's thread then adds the manifest and gives the folder its name.
"""

import copy
import errno
import json
import shutil
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from concurrent.futures import wait as wait_for
from itertools import islice
from pathlib import Path
from time import perf_counter
from types import TracebackType
from typing import Any, TypeVar

import torch
from torch import Tensor

from motley import durable
from motley.engine.checkpoint import format as checkpoint
from motley.engine.checkpoint.format import OPTIMIZER, WEIGHTS, Origin, Progress
from motley.engine.checkpoint.pieces import Piece, write_pieces
from motley.engine.checkpoint.retention import RollingTimer, prune
from motley.engine.checkpoint.staging import Staging, host_has_room
from motley.engine.logging.journal import Journal
from motley.engine.logging.metrics import sync_logs
from motley.engine.logging.reporter import Reporter
from motley.engine.runtime.launch_info import for_a_thread
from motley.errors import MotleyError

POLL = 0.02  # seconds
GRACE = 3  # seconds that a failing job gives a save to finish
NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
Result = TypeVar("Result")


class CannotWrite(MotleyError):
    """The run's folder takes no more, so there is no use in trying to save."""


def cannot_write(run: Path, error: OSError) -> CannotWrite:
    full = error.errno in NO_SPACE
    cause = f"the disk that holds {run} is full" if full else f"cannot write to {run}: {error.strerror or error}"
    last = next(iter(checkpoint.newest_first(run)), None)
    state = f"The last checkpoint, {last}, is whole" if last else "There is no checkpoint yet"
    cure = "Free some space (train.keep_checkpoints takes less)" if full else "Mend that"
    return CannotWrite(f"output: {cause}. {state}. {cure}, then run the same command again")


class Saver:
    """All ranks make one and call it alike. As a context, it ends its thread's work on the way out."""

    def __init__(
        self,
        journal: Journal,
        state: Mapping[str, list[Piece]],  # the live tensors, weights first
        frozen: Mapping[str, Origin],
        resumed: Progress | None,
        reporter: Reporter,
    ) -> None:
        self.journal, self.state, self.frozen, self.reporter = journal, state, frozen, reporter
        self.run, self.world, self.settings = journal.run, journal.world, journal.job.recipe.train
        self.store = for_a_thread(self.world.store)
        self.timer = RollingTimer(self.settings.save_minutes)
        self._saved_step = resumed.step if resumed else None
        self._turn = threading.RLock()  # after a failure, another thread saves
        self._abandoned = threading.Event()
        self._writing: Future[Path] | None = None
        # The main stream may be stuck behind a collective when a failure calls for a save.
        self._stream = torch.cuda.Stream(self.world.device) if self.world.device.type == "cuda" else None
        self._staging: Future[Staging | None] | None = None
        if self.settings.save_every:  # pinning takes seconds, which the first steps hide
            self._staging = self._in_thread(self._new_staging)
        self.step_finished(resumed or Progress())

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._writing and isinstance(error, Exception):
            wait_for([self._writing], GRACE if self.world.everyone.size > 1 else None)
        self._abandoned.set()
        works: list[Future[Any] | None] = [self._writing, self._staging]
        wait_for(filter(None, works), GRACE)

    def step_finished(self, progress: Progress) -> None:
        """The live tensors are those of this step, once the device has done the work that it was given so far."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        self.finished = copy.deepcopy(progress)

    def reach_device(self) -> None:
        """Returns once this thread can copy from the device, whatever the main thread is waiting for."""
        if self._stream:
            tensors = (tensor for tensor in self._tensors() if tensor.is_cuda)
            with torch.cuda.stream(self._stream):
                for tensor in islice(tensors, 1):
                    tensor.reshape(-1)[:1].cpu()

    def save(self, rolling: bool) -> float:
        """Saves the finished step, in the background if it can. Returns the seconds that training was held up."""
        started = perf_counter()
        self._staging = self._staging or self._in_thread(self._new_staging)
        self._save(self._staging.result(), rolling)
        return perf_counter() - started

    def save_and_wait(self) -> None:
        """Saves the finished step straight from the device, unless it is saved already."""
        with self._turn:
            self._save(None, rolling=False)
            self._wait()

    def _save(self, staging: Staging | None, rolling: bool) -> None:
        with self._turn:
            progress = self.finished
            if progress.step == self._saved_step:
                return
            self._wait()
            self._saved_step = progress.step
            self.world.watchdog.note("saving a checkpoint")
            self.timer.save_begins()
            self.journal.flush()
            state = {kind: pieces for kind, pieces in self.state.items() if progress.updates or kind == WEIGHTS}
            if staging:
                copies = iter(staging.copy([tensor for pieces in state.values() for _, _, tensor in pieces]))
                state = {kind: [(name, box, next(copies)) for name, box, _ in pieces] for kind, pieces in state.items()}
            self._writing = self._in_thread(lambda: self._write(progress, state, rolling))
            if not staging:
                self._wait()

    def check(self) -> None:
        """Report a save that has ended since."""
        with self._turn:
            if self._writing and self._writing.done():
                self._wait()

    def _wait(self) -> None:
        if self._writing:
            self.world.watchdog.note("waiting for a checkpoint to be written")
            folder, self._writing = self._writing.result(), None
            self.reporter.note(f"Saved {folder}")

    def _tensors(self) -> list[Tensor]:
        return [tensor for pieces in self.state.values() for _, _, tensor in pieces]

    def _new_staging(self) -> Staging | None:
        """None if saves are to wait for the disk: by choice, or because a copy would not fit in the host's memory."""
        on_this_machine = sum(tensor.nbytes for tensor in self._tensors()) * self.world.watchdog.launch_info.local_size
        if self.settings.save_in_background and host_has_room(on_this_machine):
            return Staging(self._tensors())
        return None

    def _in_thread(self, work: Callable[[], Result]) -> Future[Result]:
        """A pool's thread would keep the process from ending while a disk hangs."""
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

    def _write(self, progress: Progress, state: Mapping[str, list[Piece]], rolling: bool) -> Path:
        folder, rank, key = checkpoint.folder_of(self.run, progress.step), self.world.rank, f"save/{progress.step}"
        draft, report = durable.draft_of(folder), dict[str, Any](files={}, failure=None)
        try:
            draft.mkdir(parents=True, exist_ok=True)
            for kind in (WEIGHTS, OPTIMIZER):
                pieces = state.get(kind, ())
                report["files"] |= write_pieces(draft, f"{kind}-{rank:05}", pieces, self._abandoned, self._stream)
        except OSError as error:
            report["failure"] = error.errno, error.strerror
        self.store.set(f"{key}/{rank}", json.dumps(report))
        if rank == 0:
            reports = [json.loads(self._take(f"{key}/{other}")) for other in range(self.world.everyone.size)]
            self.store.set(key, self._commit(folder, progress, reports, rolling))
        if problem := self._await(key):
            raise CannotWrite(problem)
        self.timer.save_ends()
        return folder

    def _await(self, key: str) -> str:
        pause = POLL
        while not self.store.check([key]):
            if self._abandoned.wait(pause):
                raise CancelledError
            pause = min(1.2 * pause, 1.0)
        return self.store.get(key).decode()

    def _take(self, key: str) -> str:
        value = self._await(key)
        self.store.delete_key(key)
        return value

    def _commit(self, folder: Path, progress: Progress, reports: list[dict[str, Any]], rolling: bool) -> str:
        """Returns what went wrong, if anything. Older checkpoints go only once this one is on the disk."""
        draft, files = durable.draft_of(folder), {name: seal for own in reports for name, seal in own["files"].items()}
        try:
            if failure := next((own["failure"] for own in reports if own["failure"]), None):
                raise OSError(*failure)
            durable.replace(
                draft / checkpoint.MANIFEST, checkpoint.manifest_text(progress, self.frozen, files, rolling)
            )
            sync_logs(self.run)
            draft.rename(folder)
            for parent in (folder.parent, self.run):
                durable.sync(parent)
            prune(self.run, self.settings.keep_checkpoints)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            return str(cannot_write(self.run, error))
        return ""

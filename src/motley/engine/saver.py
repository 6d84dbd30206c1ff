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
from pathlib import Path
from time import perf_counter
from types import TracebackType
from typing import Any, TypeVar

import torch

from motley import durable
from motley.engine import checkpoint
from motley.engine.checkpoint import OPTIMIZER, WEIGHTS, Origin, Progress
from motley.engine.metrics import sync_logs
from motley.engine.pieces import Piece, write_pieces
from motley.engine.report import Reporter
from motley.engine.seating import for_a_thread
from motley.engine.staging import Staging
from motley.engine.world import World
from motley.errors import MotleyError
from motley.recipe import Train

POLL = 0.02  # seconds
GRACE = 3  # seconds that a failing job gives a save to finish
NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
Result = TypeVar("Result")


def cannot_write(run: Path, error: OSError) -> MotleyError:
    full = error.errno in NO_SPACE
    cause = f"the disk that holds {run} is full" if full else f"cannot write to {run}: {error.strerror or error}"
    last = next(iter(checkpoint.newest_first(run)), None)
    state = f"The last checkpoint, {last}, is whole" if last else "There is no checkpoint yet"
    cure = "Free some space (train.keep_checkpoints takes less)" if full else "Mend that"
    return MotleyError(f"output: {cause}. {state}. {cure}, then run the same command again")


class Saver:
    """All ranks make one and call it alike. As a context, it ends its thread's work on the way out."""

    def __init__(
        self,
        run: Path,
        state: Mapping[str, list[Piece]],  # the live tensors, weights first
        frozen: Mapping[str, Origin],
        settings: Train,
        world: World,
        reporter: Reporter,
    ) -> None:
        self.run, self.state, self.frozen, self.settings = run, state, frozen, settings
        self.world, self.reporter, self.store = world, reporter, for_a_thread(world.store)
        self._abandoned = threading.Event()
        self._writing: Future[Path] | None = None
        self._staging: Future[Staging] | None = None
        if settings.save_in_background and settings.save_every:  # pinning takes seconds, which the first steps hide
            self._staging = self._in_thread(lambda: Staging([t for pieces in state.values() for _, _, t in pieces]))

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._writing and isinstance(error, Exception):
            wait_for([self._writing], GRACE if self.world.everyone.size > 1 else None)
        self._abandoned.set()
        works: list[Future[Any] | None] = [self._writing, self._staging]
        wait_for(filter(None, works), GRACE)

    def save(self, progress: Progress, last: bool = False) -> float:
        """Returns the seconds that it took. The `last` one is written straight from the device, and waited for."""
        started, progress = perf_counter(), copy.deepcopy(progress)
        self.wait()
        self.world.watch.note("saving a checkpoint")
        state = {kind: pieces for kind, pieces in self.state.items() if progress.updates or kind == WEIGHTS}
        if staging := None if last else self._staging:
            copies = iter(staging.result().copy([tensor for pieces in state.values() for _, _, tensor in pieces]))
            state = {kind: [(name, box, next(copies)) for name, box, _ in pieces] for kind, pieces in state.items()}
        self._writing = self._in_thread(lambda: self._write(progress, state))
        if not staging:
            self.wait()
        return perf_counter() - started

    def check(self) -> None:
        """Report a save that has ended since."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        if self._writing:
            self.world.watch.note("waiting for a checkpoint to be written")
            folder, self._writing = self._writing.result(), None
            self.reporter.note(f"Saved {folder}")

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

    def _write(self, progress: Progress, state: Mapping[str, list[Piece]]) -> Path:
        folder, rank, key = checkpoint.folder_of(self.run, progress.step), self.world.rank, f"save/{progress.step}"
        draft, report = durable.draft_of(folder), dict[str, Any](files={}, failure=None)
        try:
            draft.mkdir(parents=True, exist_ok=True)
            for kind in (WEIGHTS, OPTIMIZER):
                report["files"] |= write_pieces(draft, f"{kind}-{rank:05}", state.get(kind, ()), self._abandoned)
        except OSError as error:
            report["failure"] = error.errno, error.strerror
        self.store.set(f"{key}/{rank}", json.dumps(report))
        if rank == 0:
            reports = [json.loads(self._take(f"{key}/{other}")) for other in range(self.world.everyone.size)]
            self.store.set(key, self._commit(folder, progress, reports))
        if problem := self._await(key):
            raise MotleyError(problem)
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

    def _commit(self, folder: Path, progress: Progress, reports: list[dict[str, Any]]) -> str:
        """Returns what went wrong, if anything. Older checkpoints go only once this one is on the disk."""
        draft, files = durable.draft_of(folder), {name: seal for own in reports for name, seal in own["files"].items()}
        try:
            if failure := next((own["failure"] for own in reports if own["failure"]), None):
                raise OSError(*failure)
            durable.replace(draft / checkpoint.MANIFEST, checkpoint.manifest_text(progress, self.frozen, files))
            sync_logs(self.run)
            draft.rename(folder)
            for parent in (folder.parent, self.run):
                durable.sync(parent)
            keep = self.settings.keep_checkpoints
            for old in checkpoint.newest_first(self.run)[keep:] if keep else ():
                shutil.rmtree(old.rename(durable.draft_of(old)), ignore_errors=True)  # never half there by its name
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            return str(cannot_write(self.run, error))
        return ""

"""Opening a run, new or under way: what `motley train` and the engine for RL do before they load any weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from motley.engine import run_folder
from motley.engine.checkpoint.format import Checkpoint, Origin, Progress
from motley.engine.checkpoint.origins import frozen_origins
from motley.engine.checkpoint.resuming import check_resumable, last_good
from motley.engine.checkpoint.retention import check_room, checkpoint_bytes, further_checkpoints
from motley.engine.checkpoint.start_from import Inherited, inherited
from motley.engine.job import Job
from motley.engine.logging.reporter import Reporter
from motley.engine.runtime.consistency import check_ranks_alike
from motley.engine.runtime.world import World


@dataclass(frozen=True)
class OpenRun:
    resume: Checkpoint | None  # its last whole checkpoint
    start: Inherited | None  # what a new run takes from `start_from`
    frozen: dict[str, Origin]  # by part
    disk_note: str  # the size of its checkpoints, and the room for them


@contextmanager
def open_for_training(
    job: Job,
    world: World,
    reporter: Reporter,
    template: str,
    kept_defaults: dict[str, Any],
    allow_changes: bool,
    rank_table: Sequence[Sequence[str]] = (),
) -> Iterator[OpenRun]:
    """All ranks enter. The run's folder is theirs until they leave, and describes this job."""
    run = Path(job.recipe.output)
    with run_folder.claimed(run, world):
        check_ranks_alike(job, world)
        resume, damaged = last_good(run, reporter, world)
        if resume:
            world.on_first(lambda: check_resumable(job, resume, kept_defaults, allow_changes, reporter))
        disk_note = world.on_first(lambda: _check_disk(job, resume.progress if resume else Progress()))
        frozen = world.on_first(lambda: frozen_origins(job.assembly))
        start = inherited(job.assembly, world, reporter) if job.recipe.start_from and not resume else None
        run_folder.begin(run, job, template, kept_defaults, rank_table, damaged, world)
        yield OpenRun(resume, start, frozen, disk_note)


def _check_disk(job: Job, progress: Progress) -> str:
    """Refuses a disk without room for the checkpoints to come. Returns a line about their size."""
    run = Path(job.recipe.output)
    count = 1  # an engine's caller decides how long its run is
    if job.train is not None:
        steps = job.steps(progress.step, progress.samples)
        count = further_checkpoints(run, job.recipe.train, progress.step, steps, evaluates=job.eval is not None)
    return check_room(run, checkpoint_bytes(job.assembly), count)

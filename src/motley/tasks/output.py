"""A run's folder: who may train into it, and what is written there before the first step."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from motley import durable
from motley import recipe as recipes
from motley.data.fingerprint import Fingerprint
from motley.engine import checkpoint
from motley.engine.job import Job
from motley.engine.metrics import OVERVIEW
from motley.engine.saver import cannot_write
from motley.engine.world import World
from motley.errors import MotleyError
from motley.recipe import Recipe
from motley.recipe.schema import LLM
from motley.tasks.overview import overview

RECIPE = "recipe.yaml"
TEMPLATE = "chat_template.jinja"
FINGERPRINT = "data.fingerprint"
LOCK = ".lock"
LOCK_WAIT = 2  # seconds, for a job that has just been killed to let go


def _earlier(run: Path) -> Recipe | None:
    """The recipe of a run that can be resumed."""
    return recipes.load(run / RECIPE) if (run / RECIPE).exists() and checkpoint.newest_first(run) else None


def with_revisions_of(run: Path, recipe: Recipe) -> Recipe:
    """A resumed run keeps the hub revisions that it began with."""
    if (earlier := _earlier(run)) is None:
        return recipe

    def pinned(name: str) -> Any:
        now, before = recipe.modules()[name], earlier.modules().get(name)
        return replace(now, revision=now.revision or before.revision) if before and before.model == now.model else now

    return replace(recipe, llm=pinned(LLM), encoders={name: pinned(name) for name in recipe.encoders})


def check(run: Path) -> None:
    if (run / RECIPE).exists() and not (run / TEMPLATE).exists():
        raise MotleyError(f"output: {run} holds a {RECIPE} that is no run's and would be overwritten; choose another")


@contextmanager
def claimed(run: Path, world: World) -> Iterator[None]:
    """All ranks enter. The first holds the folder against other jobs."""

    def lock() -> None:
        try:
            run.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(run / LOCK, timeout=LOCK_WAIT))
        except Timeout:
            raise MotleyError(
                f"output: another job is training into {run}; wait for it, or choose another output"
            ) from None
        except OSError as error:
            raise cannot_write(run, error) from None

    with ExitStack() as held:
        world.on_first(lock)
        yield


def begin(
    run: Path, job: Job, template: str, rows: Sequence[Sequence[str]], damaged: Sequence[Path], world: World
) -> None:
    """All ranks call this. Clears away half-written checkpoints, and writes what the run goes on with."""

    def write() -> None:
        assert job.train is not None
        try:
            for draft in (run / checkpoint.FOLDER).glob(".step-*.draft"):
                shutil.rmtree(draft)
            for folder in damaged:  # kept, since the fault may be the file system's and pass
                names = (folder.with_name(f"{folder.name}.damaged{number or ''}") for number in count())
                folder.rename(next(name for name in names if not name.exists()))
            durable.replace(run / TEMPLATE, template)
            recipes.save(job.recipe, run / RECIPE)
            durable.replace(run / OVERVIEW, json.dumps(overview(job, rows, world)))
            durable.replace(run / FINGERPRINT, Fingerprint.of(job.train).to_bytes())
        except OSError as error:
            raise cannot_write(run, error) from None

    world.on_first(write)
    if not (run / RECIPE).exists():
        raise MotleyError(f"output: rank {world.rank} does not see {run}; all machines must share that folder")

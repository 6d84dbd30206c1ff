"""A run's folder: who may train into it, and what is written there before the first step."""

import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from filelock import Timeout

from motley import durable, plugins
from motley.data.index.fingerprint import Fingerprint
from motley.engine.checkpoint.best import HELD_OUT
from motley.engine.checkpoint.format import FOLDER, run_of
from motley.engine.checkpoint.model_record import MODELS, RECORD, Record, copy_descriptions, is_record, write_listing
from motley.engine.checkpoint.saver import cannot_write
from motley.engine.job import Job
from motley.engine.logging.metrics import EXPERTS, METRICS, OVERVIEW, SCORES, SKIPPED, TRACES, WANDB_ID
from motley.engine.logging.overview import overview
from motley.engine.runtime.world import World
from motley.errors import MotleyError
from motley.locks import locked
from motley.recipe import Recipe, save

RECIPE = "recipe.yaml"
TEMPLATE = "chat_template.jinja"
FINGERPRINT = "data.fingerprint"
REFERENCE_SCORES = "reference.safetensors"
LOCK = ".lock"
LOCK_WAIT = 2  # seconds, for a job that has just been killed to let go
VISIBLE_WITHIN = 90  # seconds. NFS remembers for up to a minute that a file was missing
# All that training writes into a run, replaces there, or removes from it, apart from the copies under `MODELS`.
ENTRIES = (
    RECIPE, TEMPLATE, FINGERPRINT, METRICS, SKIPPED, OVERVIEW, EXPERTS, WANDB_ID, RECORD, HELD_OUT, REFERENCE_SCORES,
    f"{TRACES}/step-*.json", f"{SCORES}/step-*.json", f"{FOLDER}/step-*",
)  # fmt: skip


def check(recipe: Recipe) -> None:
    """Refuses an `output` in which training would replace a file that Motley did not write."""
    run = Path(recipe.output)
    if is_record(run / RECORD):
        return
    modules = {*recipe.modules(), "image"}  # a published VLM brings an encoder of that name
    copies = [f"{MODELS}/{module}" for module in modules]
    # A run of format 2 has no record, and its other entries are its own. Resuming adds the records and the copies.
    is_older_run = (run / FINGERPRINT).exists() or any(run.glob(f"{FOLDER}/step-*/weights-*"))
    for pattern in [RECORD, HELD_OUT, *copies] if is_older_run else [*ENTRIES, *copies]:
        if taken := next(run.glob(pattern), None):
            raise MotleyError(
                f"output: {run} holds a {taken.relative_to(run)} that is no run's and would be overwritten; "
                "move that away, or choose another output"
            )


def check_plugins(recipe: Recipe, key: Literal["output", "start_from"]) -> None:
    """Refuses a recipe that names no plugins, if the run under this key has some."""
    run = getattr(recipe, key)
    if run is None:
        return
    stored_recipe = run_of(Path(run)) / RECIPE
    if not stored_recipe.is_file():  # a folder that is no run is refused when its weights are read
        return
    try:
        plugins.check_named(stored_recipe, recipe)
    except MotleyError as error:
        raise MotleyError(f"{key}: {error}") from None


@contextmanager
def claimed(run: Path, world: World) -> Iterator[None]:
    """All ranks enter. The first locks the folder against other jobs, and clears away half-written checkpoints."""

    def lock() -> None:
        try:
            run.mkdir(parents=True, exist_ok=True)
            held.enter_context(locked(run / LOCK, LOCK_WAIT))
            for draft in (run / FOLDER).glob(".step-*.draft"):
                shutil.rmtree(draft)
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
    run: Path,
    job: Job,
    template: str,
    kept_defaults: dict[str, Any],
    rows: Sequence[Sequence[str]],
    damaged: Sequence[Path],
    world: World,
) -> None:
    """All ranks call this. The first sets `damaged` checkpoints aside, and writes what describes the run.

    `template` is the chat template, and `rows` are those of the table of which rank holds what.
    """

    def write() -> None:
        try:
            Record.of(job.assembly, kept_defaults).write(run)  # first, since it marks the folder as a run's
            copy_descriptions(run, job.assembly)
            write_listing(run, job.assembly)
            for folder in damaged:
                _set_aside(folder)
            durable.replace(run / TEMPLATE, template)
            save(job.recipe, run / RECIPE)
            if job.train is not None:  # an RL engine has no data
                durable.replace(run / OVERVIEW, json.dumps(overview(job, rows, world)))
                durable.replace(run / FINGERPRINT, Fingerprint.of(job.train).to_bytes())
        except OSError as error:
            raise cannot_write(run, error) from None

    world.on_first(write)
    if not _appears(run / RECIPE, within=min(VISIBLE_WITHIN, job.recipe.train.timeout)):
        raise MotleyError(f"output: rank {world.rank} does not see {run}; all machines must share that folder")


def _set_aside(checkpoint: Path) -> None:
    """Renames a damaged checkpoint. It is kept, since the fault may be the file system's and pass."""
    target = checkpoint.with_name(f"{checkpoint.name}.damaged")
    number = 0
    while target.exists():
        number += 1
        target = checkpoint.with_name(f"{checkpoint.name}.damaged{number}")
    checkpoint.rename(target)


def _appears(file: Path, within: float) -> bool:
    """Whether this machine sees, within so many seconds, a file that another has just written."""
    deadline = time.monotonic() + within
    while not file.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.25)
        for folder in (file.parent.parent, file.parent):
            with suppress(OSError):
                os.listdir(folder)  # opening a folder makes NFS ask its server again
    return True

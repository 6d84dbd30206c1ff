"""Which checkpoint of a run to use, and whether a job may go on from it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from motley import recipe as recipes
from motley.data.index.fingerprint import Fingerprint
from motley.engine import run_folder as output
from motley.engine.checkpoint import format as checkpoint
from motley.engine.checkpoint import migration
from motley.engine.checkpoint import model_record as record
from motley.engine.checkpoint.format import Checkpoint, Damaged
from motley.engine.checkpoint.model_record import Record
from motley.engine.checkpoint.origins import changed_origins, origins
from motley.engine.checkpoint.stored import check_fit
from motley.engine.job import Job
from motley.engine.logging.metrics import SKIPPED, read_log
from motley.engine.logging.reporter import Reporter
from motley.engine.runtime.world import World
from motley.errors import MotleyError
from motley.recipe import Recipe
from motley.recipe.changes import result_changes
from motley.recipe.files import with_defaults
from motley.recipe.schema import key_of

# The keys of `data` whose whole effect is in the samples.
HOW_READ = (
    "train", "media_root", "chat_template", "columns", "prompt", "allow_downloads",
    "ignore", "encoding", "template_args", "special_tokens", "max_length", "too_long",
)  # fmt: skip


def last_good(
    run: Path, reporter: Reporter, world: World | None = None, only: str = ""
) -> tuple[Checkpoint | None, list[Path]]:
    """The newest checkpoint whose files are whole, and the damaged ones after it. All ranks of `world` call this."""
    folders = world.on_first(lambda: checkpoint.newest_first(run)) if world else checkpoint.newest_first(run)
    faults: list[str] = []
    for at, folder in enumerate(folders):
        try:
            found = _verified(folder, world, only)
        except Damaged as fault:
            faults.append(str(fault))
            continue
        for text in faults:
            reporter.warn(f"{text}; using {folder.name} instead")
        return found, folders[:at]
    if faults:
        raise MotleyError(
            "\n".join(faults) + f"\n{run} has no whole checkpoint. Put one back, or remove "
            f"{run / checkpoint.FOLDER} to train from the start"
        )
    return None, []


def _verified(folder: Path, world: World | None, only: str) -> Checkpoint:
    found = world.on_first(lambda: Checkpoint(folder)) if world else Checkpoint(folder)
    found.verify(world, only)
    return found


def open_run(path: Path, reporter: Reporter, world: World | None = None) -> tuple[Path, Checkpoint]:
    """A run's folder and the checkpoint to take weights from, given either."""
    if (run := checkpoint.run_of(path)) != path:
        return run, _verified(path, world, checkpoint.WEIGHTS)
    found, _ = last_good(path, reporter, world, checkpoint.WEIGHTS)
    if found is None:
        raise MotleyError(f"{path}: holds no checkpoint; give the `output` folder of a run that has been trained")
    return path, found


def check_resumable(
    job: Job, resume: Checkpoint, kept_defaults: Mapping[str, Any], allow_changes: bool, reporter: Reporter
) -> None:
    run, recipe = Path(job.recipe.output), job.recipe
    earlier = recipes.load(run / output.RECIPE) if (run / output.RECIPE).exists() else recipe
    kept = Record.read(run)
    changes = list(_changes(job, with_defaults(earlier, kept_defaults), resume))
    if kept is None:
        if any(change.startswith("data.train: ") for change in changes):
            changes.append(migration.READ_DIFFERENTLY)
        changes += (f"{fault} (a fault that has since been mended)" for fault in migration.mended_faults(job, resume))
    listed = "".join(f"\n  {change}" for change in changes)
    if changes and not allow_changes:
        raise MotleyError(
            f"output: {run} holds a run whose recipe, data or models differ:{listed}\n"
            "Choose another output, or pass --allow-changes to resume with these changes"
        )
    misplaced = migration.misplaced_adapters(resume)
    if spare := [name for name in check_fit(resume, job.assembly, "output") if name not in misplaced]:
        raise MotleyError(
            f"output: {resume.folder} has {spare[0]}, which this model has no place for. To go on from its weights, "
            f"choose another output and set start_from to {run}"
        )
    if changes:
        reporter.warn(f"resuming with these changes:{listed}")
    if kept and (others := kept.other_libraries()):
        reporter.warn(f"the run trained with other versions of these libraries: {', '.join(others)}")
    if (earlier.train.steps, earlier.train.epochs) != (recipe.train.steps, recipe.train.epochs):
        reporter.note("The run's length has changed, so the learning rate's warm-up and decay stretch to the new one")


def _changes(job: Job, earlier: Recipe, resume: Checkpoint) -> Iterator[str]:
    run, data = Path(job.recipe.output), job.recipe.data
    assert job.train is not None
    try:
        fingerprint = Fingerprint.from_bytes((run / output.FINGERPRINT).read_bytes())
    except FileNotFoundError:
        pass  # runs of format 1 have none
    except (OSError, SafetensorError, TypeError):
        yield f"data.train: cannot be compared, since {run / output.FINGERPRINT} is damaged"
    else:
        known_bad = {line.get("sample", -1) for line in read_log(run / SKIPPED)}
        yield from (f"data.train: {change}" for change in fingerprint.differences(job.train, known_bad))
        # With the samples themselves compared, it does not matter where they lie or how they are spelled.
        earlier = replace(earlier, data=replace(earlier.data, **{name: getattr(data, name) for name in HOW_READ}))
    yield from result_changes(earlier, job.recipe)
    for module, copy in record.copies(run).items():
        if source := job.assembly.sources().get(module):
            yield from (f"{key_of(module)}.model: {edit}" for edit in record.edits(module, copy, source.folder))
    for part, (before, now) in changed_origins(resume.frozen, origins(job.assembly, resume.frozen)).items():
        yield f"{part}: the frozen weights in {now.source}: SHA-256 {before.sha256[:12]} → {now.sha256[:12]}"

"""Which checkpoint of a run to use, and whether a job may go on from it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from motley.data.index.fingerprint import Fingerprint
from motley.engine import run_folder
from motley.engine.checkpoint import migration
from motley.engine.checkpoint.best import best_folder, no_best
from motley.engine.checkpoint.format import FOLDER, WEIGHTS, Checkpoint, Damaged, names_best, newest_first, run_of
from motley.engine.checkpoint.model_record import Record, edits, model_copies
from motley.engine.checkpoint.origins import changed_origins, origins
from motley.engine.checkpoint.stored import check_fit
from motley.engine.job import Job
from motley.engine.logging.metrics import SKIPPED, read_log
from motley.engine.logging.reporter import Reporter
from motley.engine.runtime.world import World
from motley.errors import MotleyError
from motley.recipe import Recipe, load
from motley.recipe.changes import result_changes
from motley.recipe.files import with_defaults
from motley.recipe.schema import key_of

# The keys of `data` whose whole effect is in the samples.
READING_KEYS = (
    "train", "media_root", "chat_template", "columns", "prompt", "allow_downloads",
    "ignore", "encoding", "template_args", "special_tokens", "max_length", "too_long",
)  # fmt: skip


def last_good(
    run: Path, reporter: Reporter, world: World | None = None, only: str = ""
) -> tuple[Checkpoint | None, list[Path]]:
    """The newest checkpoint whose files are whole, and the folders of the damaged ones after it.

    All ranks of `world` call this. Only the files whose names begin with `only` are checked.
    """
    folders = world.on_first(lambda: newest_first(run)) if world else newest_first(run)
    faults: dict[Path, str] = {}
    for folder in folders:
        try:
            checkpoint = _open_verified(folder, world, only)
        except Damaged as fault:
            faults[folder] = str(fault)
            continue
        for text in faults.values():
            reporter.warn(f"{text}; using {folder.name} instead")
        return checkpoint, list(faults)
    if faults:
        advice = f"{run} has no whole checkpoint. Put one back, or remove {run / FOLDER} to train from the start"
        raise MotleyError("\n".join([*faults.values(), advice]))
    return None, []


def _open_verified(folder: Path, world: World | None, only: str) -> Checkpoint:
    checkpoint = world.on_first(lambda: Checkpoint(folder)) if world else Checkpoint(folder)
    checkpoint.verify(world, only)
    if world:
        checkpoint.read_headers_together(world, only)
    return checkpoint


def open_run(path: Path, reporter: Reporter, world: World | None = None) -> tuple[Path, Checkpoint]:
    """A run's folder and the checkpoint to take weights from. `path` is the run, a checkpoint, or `RUN@best`."""
    run = run_of(path)
    if names_best(path) and newest_first(run):
        folder = world.on_first(lambda: best_folder(run)) if world else best_folder(run)
        if folder is None:
            raise no_best(run)
        return run, _open_verified(folder, world, only=WEIGHTS)
    if run != path and not names_best(path):
        return run, _open_verified(path, world, only=WEIGHTS)
    checkpoint, _ = last_good(run, reporter, world, only=WEIGHTS)
    if checkpoint is None:
        raise MotleyError(f"{run}: holds no checkpoint; give the `output` folder of a run that has been trained")
    return run, checkpoint


def check_resumable(
    job: Job, resume: Checkpoint, kept_defaults: Mapping[str, Any], allow_changes: bool, reporter: Reporter
) -> None:
    """Refuses a job that would not compute what its run began to compute, unless changes are allowed."""
    recipe = job.recipe
    run = Path(recipe.output)
    earlier = load(run / run_folder.RECIPE) if (run / run_folder.RECIPE).exists() else recipe
    record = Record.read(run)

    changes = list(_changes(job, with_defaults(earlier, kept_defaults), resume))
    if record is None:  # a run of format 2, for which Motley itself may be what has changed
        if any(change.startswith("data.train: ") for change in changes):
            changes.append(migration.READ_DIFFERENTLY)
        for fault in migration.mended_faults(job, resume):
            changes.append(f"{fault} (a fault that has since been mended)")
    listed = "".join(f"\n  {change}" for change in changes)
    if changes and not allow_changes:
        raise MotleyError(
            f"output: {run} holds a run whose recipe, data or models differ:{listed}\n"
            "Choose another output, or pass --allow-changes to resume with these changes"
        )
    _check_keeps_all_weights(job, resume)

    if changes:
        reporter.warn(f"resuming with these changes:{listed}")
    changed_libraries = record.changed_libraries() if record else []
    if changed_libraries:
        reporter.warn(f"the run trained with other versions of these libraries: {', '.join(changed_libraries)}")
    if (earlier.train.steps, earlier.train.epochs) != (recipe.train.steps, recipe.train.epochs):
        reporter.note("The run's length has changed, so the learning rate's warm-up and decay stretch to the new one")


def _check_keeps_all_weights(job: Job, resume: Checkpoint) -> None:
    """Not even `--allow-changes` lets a run drop a weight that it has trained."""
    never_trained = migration.misplaced_adapters(resume)
    unexpected = [name for name in check_fit(resume, job.assembly, "output") if name not in never_trained]
    if unexpected:
        raise MotleyError(
            f"output: {resume.folder} has {unexpected[0]}, which this model has no place for. To go on from its "
            f"weights, choose another output and set start_from to {Path(job.recipe.output)}"
        )


def _changes(job: Job, earlier: Recipe, resume: Checkpoint) -> Iterator[str]:
    """A line for each edit of the data, the recipe or the models that changes the result."""
    if job.train is None:  # an RL engine has no data
        yield from result_changes(earlier, job.recipe)
        yield from _model_changes(job, resume)
        return
    run = Path(job.recipe.output)
    try:
        fingerprint = Fingerprint.from_bytes((run / run_folder.FINGERPRINT).read_bytes())
    except FileNotFoundError:
        pass  # as where checkpoints alone were copied into a new folder: only the recipe's keys can tell of an edit
    except (OSError, SafetensorError, TypeError):
        yield f"data.train: cannot be compared, since {run / run_folder.FINGERPRINT} is damaged"
    else:
        known_bad = {line.get("sample", -1) for line in read_log(run / SKIPPED)}
        for difference in fingerprint.differences(job.train, known_bad):
            yield f"data.train: {difference}"
        # With the samples themselves compared, it does not matter where they lie or how they are spelled.
        reading = {key: getattr(job.recipe.data, key) for key in READING_KEYS}
        earlier = replace(earlier, data=replace(earlier.data, **reading))
    yield from result_changes(earlier, job.recipe)
    yield from _model_changes(job, resume)


def _model_changes(job: Job, resume: Checkpoint) -> Iterator[str]:
    sources = job.assembly.sources()
    for module, copy in model_copies(Path(job.recipe.output)).items():
        if module in sources:
            for edit in edits(module, copy, sources[module].folder):
                yield f"{key_of(module)}.model: {edit}"
    current_origins = origins(job.assembly, resume.frozen)
    for part, (before, now) in changed_origins(resume.frozen, current_origins).items():
        yield f"{part}: the frozen weights in {now.source}: SHA-256 {before.sha256[:12]} → {now.sha256[:12]}"

"""Train, or resume what the recipe's `output` holds."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from motley import plugins
from motley import recipe as recipes
from motley.engine import run_folder as output
from motley.engine.checkpoint.continuation import Continuation
from motley.engine.checkpoint.format import Progress, run_of
from motley.engine.checkpoint.origins import frozen_origins
from motley.engine.checkpoint.resuming import check_resumable, last_good
from motley.engine.checkpoint.retention import check_room, checkpoint_bytes, further_checkpoints
from motley.engine.checkpoint.start_from import inherited
from motley.engine.input.bad_samples import check_bad_share
from motley.engine.job import Job
from motley.engine.logging.metrics import check_wandb, read_metrics
from motley.engine.logging.rank_table import HEADER, rank_rows
from motley.engine.logging.reporter import Reporter, Silent
from motley.engine.prepare import prepare
from motley.engine.runtime.consistency import check_ranks_alike
from motley.engine.runtime.out_of_memory import memory_advice
from motley.engine.runtime.start import Start
from motley.engine.runtime.world import LaunchInfo, device_type, join
from motley.engine.trainer import Trainer
from motley.errors import MotleyError, Stopped, counted
from motley.exports.check import check_exportable
from motley.exports.stock_class import why_no_stock_class
from motley.recipe import Recipe, RecipeLike


@dataclass(frozen=True)
class Trained:
    """A finished run. It stands for its folder wherever a path is taken."""

    output: Path

    def __fspath__(self) -> str:
        return str(self.output)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return read_metrics(self.output)


def train(
    recipe: RecipeLike,
    overrides: Iterable[str] = (),
    *,
    nproc: int | None = None,
    allow_changes: bool = False,
    reporter: Reporter | None = None,
) -> Trained:
    """Train on `nproc` new processes, or as one of torchrun's, or else in this one.

    A script that passes `nproc` needs the usual `if __name__ == "__main__":` guard. SIGTERM or Ctrl-C raises `Stopped`
    once the step is done and saved.
    """
    loaded = recipes.load(recipe, overrides)
    start = Start.of(nproc, reporter)
    run, ranks, reporter = Path(loaded.output), start.ranks, start.reporter
    plugins.load(loaded.plugins)
    device_type(loaded.train, start.local_size)
    check_wandb(loaded.train)
    output.check(run, {*loaded.modules(), "image"})  # a LLaVA brings an encoder of that name
    going_on = Continuation.of(loaded)
    if not going_on.under_way:
        _check_plugins_of_start(loaded)
    job, chat = prepare(going_on.recipe, ranks, reporter, going_on.pinned, going_on.under_way)
    if not going_on.under_way:
        check_exportable(job.assembly, chat)
    if reason := why_no_stock_class(job.assembly):
        reporter.warn(
            f"no stock transformers class will fit this model ({reason}); its export will need `import motley`"
        )
    assert job.train is not None
    check_bad_share(job.train, loaded.data.max_bad_share, "above")
    reporter.table(HEADER, rows := rank_rows(job))

    try:
        start.run(
            partial(_train, job, chat.template, going_on.kept_defaults, rows, allow_changes, reporter), loaded.plugins
        )
    finally:
        reporter.finish()
    return Trained(run)


def _check_plugins_of_start(recipe: Recipe) -> None:
    """Refuses a recipe that names no plugins, if the run that it starts from has some."""
    if recipe.start_from is None:
        return
    stored_recipe = run_of(Path(recipe.start_from)) / output.RECIPE
    if not stored_recipe.is_file():  # a folder that is no run is refused when its weights are read
        return
    try:
        plugins.check_named(stored_recipe, recipe)
    except MotleyError as error:
        raise MotleyError(f"start_from: {error}") from None


def _train(
    job: Job,
    template: str,
    kept_defaults: dict[str, Any],
    rows: list[tuple[str, ...]],
    allow_changes: bool,
    reporter: Reporter,
    launch_info: LaunchInfo,
) -> None:
    run, reporter = Path(job.recipe.output), reporter if launch_info.rank == 0 else Silent()
    with join(job.recipe.train, launch_info) as world, output.claimed(run, world), memory_advice(job):
        check_ranks_alike(job, world)
        resume, damaged = last_good(run, reporter, world)
        if resume:
            world.on_first(lambda: check_resumable(job, resume, kept_defaults, allow_changes, reporter))
        reporter.note(world.on_first(lambda: _check_disk(job, resume.progress if resume else Progress())))
        frozen = world.on_first(lambda: frozen_origins(job.assembly))
        start = inherited(job.assembly, world, reporter) if job.recipe.start_from and not resume else None
        output.begin(run, job, template, kept_defaults, rows, damaged, world)

        trainer = Trainer(job, world, reporter, resume, start)
        reporter.note(_opening(trainer, resumed=resume is not None))
        trainer.train(run, frozen)
        signal = max(world.gather(trainer.request.signal)) if trainer.leaving else 0
    if signal:
        with suppress(Stopped):  # the output has closed too, but the first cause counts
            reporter.note(f"Stopped after step {trainer.progress.step} of {trainer.steps}; the same command resumes")
        raise Stopped(signal)


def _check_disk(job: Job, progress: Progress) -> str:
    run, steps = Path(job.recipe.output), job.steps(progress.step, progress.samples)
    count = further_checkpoints(run, job.recipe.train, progress.step, steps, evaluates=job.eval is not None)
    return check_room(run, checkpoint_bytes(job.assembly), count)


def _opening(trainer: Trainer, resumed: bool) -> str:
    done, steps, world = trainer.progress.step, trainer.steps, trainer.world
    if resumed and done >= steps:
        run = trainer.job.recipe.output
        return f"{run} is at step {done} already; raise train.steps to go on, or choose another output"
    start = f"Resuming after step {done} of {steps}" if resumed else f"Training {counted(steps, 'step')}"
    precision = "fp32" if world.dtype.itemsize == 4 else "fp8" if trainer.settings.precision == "fp8" else "bf16"
    return f"{start} on {counted(world.everyone.size, 'rank')} ({world.device.type}, {precision})"

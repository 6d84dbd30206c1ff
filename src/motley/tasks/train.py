"""Train, or resume what the recipe's `output` holds."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from motley import plugins
from motley import recipe as recipes
from motley.engine import callbacks as users_callbacks
from motley.engine import run_folder
from motley.engine.callbacks import Callback
from motley.engine.checkpoint.best import History, best_folder, note_held_out_data
from motley.engine.checkpoint.continuation import Continuation
from motley.engine.checkpoint.format import BEST, Progress
from motley.engine.checkpoint.saver import cannot_write
from motley.engine.fitting import fitted_by_plan
from motley.engine.input.bad_samples import check_bad_share
from motley.engine.job import Job
from motley.engine.logging.metrics import check_wandb, read_metrics
from motley.engine.logging.rank_table import HEADER, rank_rows
from motley.engine.logging.reporter import Reporter, Silent
from motley.engine.opening import open_for_training
from motley.engine.prepare import prepare
from motley.engine.runtime.out_of_memory import memory_advice
from motley.engine.runtime.start import Start
from motley.engine.runtime.world import LaunchInfo, device_type, join
from motley.engine.trainer import Trainer
from motley.errors import Stopped, counted
from motley.exports.check import check_exportable
from motley.exports.stock_class import why_no_stock_class
from motley.recipe import RecipeLike


@dataclass(frozen=True)
class Trained:
    """A finished run. It stands for its folder wherever a path is taken."""

    output: Path

    def __fspath__(self) -> str:
        return str(self.output)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return read_metrics(self.output)

    @property
    def best(self) -> Path | None:
        """The checkpoint with the lowest held-out loss, if any was evaluated."""
        return best_folder(self.output)


def train(
    recipe: RecipeLike,
    overrides: Iterable[str] = (),
    *,
    nproc: int | None = None,
    allow_changes: bool = False,
    callbacks: Iterable[Callback] = (),
    reporter: Reporter | None = None,
) -> Trained:
    """Trains on `nproc` new processes, or as one of torchrun's, or else in this one.

    A script that passes `nproc` needs the usual `if __name__ == "__main__":` guard. SIGTERM or Ctrl-C raises `Stopped`
    once the step is done and saved. A run that `train.patience` or a callback stops returns as a finished one does.
    """
    loaded = recipes.load(recipe, overrides)
    start = Start.of(nproc, reporter)
    reporter = start.reporter
    run = Path(loaded.output)
    plugins.load(loaded.plugins)
    callbacks = users_callbacks.of_run(callbacks, loaded.plugins)
    if start.ranks > 1 and not start.launch_info:
        users_callbacks.check_portable(callbacks)
    device_type(loaded.train, start.local_size)  # refuses a device that is not there
    check_wandb(loaded.train)
    run_folder.check(loaded)
    continuation = Continuation.of(loaded)
    run_folder.check_plugins(loaded, "output" if continuation.under_way else "start_from")

    with start.preparing():
        job, chat = prepare(continuation.recipe, start.ranks, reporter, continuation.pinned, continuation.under_way)
    job = fitted_by_plan(job, reporter)
    if not continuation.under_way:
        check_exportable(job.assembly, chat)
    if reason := why_no_stock_class(job.assembly):
        reporter.warn(
            f"no stock transformers class will fit this model ({reason}); its export will need `import motley`"
        )
    assert job.train is not None
    check_bad_share(job.train, loaded.data.max_bad_share, "above")
    rank_table = rank_rows(job)
    reporter.table(HEADER, rank_table)

    work = partial(
        _train, job, chat.template, continuation.kept_defaults, rank_table, allow_changes, callbacks, reporter
    )
    try:
        start.run(work, loaded.plugins)
    finally:
        reporter.finish()
    return Trained(run)


def _train(
    job: Job,
    template: str,
    kept_defaults: dict[str, Any],
    rank_table: list[tuple[str, ...]],
    allow_changes: bool,
    callbacks: Sequence[Callback],
    reporter: Reporter,
    launch_info: LaunchInfo,
) -> None:
    """The work of one rank."""
    run = Path(job.recipe.output)
    if launch_info.rank != 0:
        reporter = Silent()
    with (
        join(job.recipe.train, launch_info) as world,
        memory_advice(job),
        open_for_training(job, world, reporter, template, kept_defaults, allow_changes, rank_table) as opened,
    ):
        reporter.note(opened.disk_note)
        resume = opened.resume
        progress = resume.progress if resume else Progress()
        world.on_first(lambda: _note_held_out_data(job, progress, reporter))

        trainer = Trainer(job, world, reporter, opened)
        reporter.note(_opening_line(trainer, resumed=resume is not None))
        trainer.train(run, opened.frozen, callbacks)
        signal = max(world.gather(trainer.request.signal)) if trainer.leaving else 0
    if signal:
        with suppress(Stopped):  # the output has closed too, but the first cause counts
            reporter.note(f"Stopped after step {trainer.progress.step} of {trainer.steps}; the same command resumes")
        raise Stopped(signal)
    if launch_info.rank == 0:
        for line in _closing_lines(trainer):
            reporter.note(line)


def _note_held_out_data(job: Job, progress: Progress, reporter: Reporter) -> None:
    """A run without steps left keeps its history, whatever `data.eval` now is."""
    run = Path(job.recipe.output)
    if job.eval is None or progress.step >= job.steps(progress.step, progress.samples):
        return
    try:
        has_changed = note_held_out_data(run, job.eval, progress.step)
    except OSError as error:
        raise cannot_write(run, error) from None
    if has_changed:
        reporter.warn("data.eval has other samples than before, so the best checkpoint and train.patience start anew")


def _opening_line(trainer: Trainer, resumed: bool) -> str:
    done = trainer.progress.step
    if resumed and done >= trainer.steps:
        run = trainer.job.recipe.output
        return f"{run} is at step {done} already; raise train.steps to go on, or choose another output"
    if resumed:
        action = f"Resuming after step {done} of {trainer.steps}"
    else:
        action = f"Training {counted(trainer.steps, 'step')}"
    world = trainer.world
    return f"{action} on {counted(world.everyone.size, 'rank')} ({world.device.type}, {_precision(trainer)})"


def _closing_lines(trainer: Trainer) -> Iterator[str]:
    """Why the run has ended early, and where its best checkpoint is, unless that is the last."""
    run = Path(trainer.job.recipe.output)
    stopped = f"Stopped after step {trainer.progress.step} of {trainer.steps}"
    if trainer.leaving and trainer.decision.out_of_patience:
        evaluations = counted(History.of(run).since_best, "evaluation")
        yield f"{stopped}: {evaluations} brought no better held-out loss. Raise train.patience to go on"
    elif trainer.leaving:
        yield f"{stopped}, as a callback asked; the same command resumes"
    saved = History.of_checkpoints(run)
    if saved.best_step not in (None, trainer.progress.step):
        loss = saved.losses[saved.best_step]
        yield f"Step {saved.best_step} has the best held-out loss, {loss:.4f}; {run}{BEST} names its checkpoint"


def _precision(trainer: Trainer) -> str:
    if trainer.world.dtype.itemsize == 4:
        return "fp32"
    return "fp8" if trainer.settings.precision == "fp8" else "bf16"

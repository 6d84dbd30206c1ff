"""Train, or resume what the recipe's `output` holds."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from motley import recipe as recipes
from motley.engine import launch
from motley.engine.checkpoint import Checkpoint
from motley.engine.job import Job
from motley.engine.metrics import read_metrics
from motley.engine.report import Reporter, Silent
from motley.engine.trainer import Trainer
from motley.engine.world import Seating, device_type, join
from motley.errors import MotleyError, counted
from motley.recipe import RecipeLike
from motley.tasks import output
from motley.tasks.prepare import prepare
from motley.tasks.ranks import show_ranks
from motley.tasks.stock_class import why_no_stock_class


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

    A script that passes `nproc` needs the usual `if __name__ == "__main__":` guard.
    """
    loaded, seating = recipes.load(recipe, overrides), Seating.from_torchrun()
    if seating and nproc is not None:
        raise MotleyError("--nproc: torchrun has started the ranks already; leave it out")
    if nproc is not None and nproc < 1:
        raise MotleyError(f"--nproc: must be at least 1, not {nproc}")
    ranks, leads = seating.size if seating else nproc or 1, not seating or seating.rank == 0
    reporter = (reporter or Reporter()) if leads else Silent()
    if ranks > 1 and not seating:
        launch.warm_up()

    run = Path(loaded.output)
    device_type(loaded.train, seating.local_size if seating else ranks)
    job, chat = prepare(output.with_revisions_of(run, loaded), ranks, reporter)
    if reason := why_no_stock_class(job.assembly):
        reporter.warn(f"no stock transformers class will fit this model ({reason}); `motley export --parts` will work")
    output.check(run, job.recipe, allow_changes, reporter)
    show_ranks(job, reporter)

    work = partial(_train, job, chat.template, reporter)
    try:
        if seating:
            work(seating)
        else:
            launch.launch(work, ranks)
    finally:
        reporter.finish()
    return Trained(run)


def _train(job: Job, template: str, reporter: Reporter, seating: Seating) -> None:
    run, reporter = Path(job.recipe.output), reporter if seating.rank == 0 else Silent()
    with join(job.recipe.train, seating) as world, output.claimed(run, job.recipe, template, world):
        resume = Checkpoint.latest(run)
        trainer = Trainer(job, world, reporter, resume)
        done, precision = trainer.progress.step, "fp32" if world.dtype.itemsize == 4 else "bf16"
        if resume and done >= trainer.steps:
            reporter.note(f"{run} is at step {done} already; raise train.steps to go on, or choose another output")
        else:
            start = (
                f"Resuming after step {done} of {trainer.steps}"
                if resume
                else f"Training {counted(trainer.steps, 'step')}"
            )
            reporter.note(f"{start} on {counted(seating.size, 'rank')} ({world.device.type}, {precision})")
        trainer.train(run)

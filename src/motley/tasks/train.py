"""Train, or resume what the recipe's `output` holds."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from motley import recipe as recipes
from motley.engine.bad_samples import check_bad_share
from motley.engine.job import Job
from motley.engine.metrics import check_wandb, read_metrics
from motley.engine.report import Reporter, Silent
from motley.engine.trainer import Trainer
from motley.engine.world import Seating, World, device_type, join
from motley.errors import MotleyError, Stopped, counted
from motley.recipe import RecipeLike
from motley.tasks import output
from motley.tasks.memory import memory_advice
from motley.tasks.origins import origins
from motley.tasks.prepare import prepare
from motley.tasks.ranks import HEADER, rank_rows
from motley.tasks.resuming import check_resumable, last_good
from motley.tasks.stages import inherited
from motley.tasks.starting import Start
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

    A script that passes `nproc` needs the usual `if __name__ == "__main__":` guard. SIGTERM or Ctrl-C raises `Stopped`
    once the step is done and saved.
    """
    loaded = recipes.load(recipe, overrides)
    start = Start.of(nproc, reporter)
    run, ranks, reporter = Path(loaded.output), start.ranks, start.reporter
    device_type(loaded.train, start.local_size)
    check_wandb(loaded.train)
    job, chat = prepare(output.with_revisions_of(run, loaded), ranks, reporter)
    if reason := why_no_stock_class(job.assembly):
        reporter.warn(
            f"no stock transformers class will fit this model ({reason}); its export will need `import motley`"
        )
    assert job.train is not None
    check_bad_share(job.train, loaded.data.max_bad_share, "above")
    output.check(run)
    reporter.table(HEADER, rows := rank_rows(job))

    try:
        start.run(partial(_train, job, chat.template, rows, allow_changes, reporter))
    finally:
        reporter.finish()
    return Trained(run)


def _train(
    job: Job, template: str, rows: list[tuple[str, ...]], allow_changes: bool, reporter: Reporter, seating: Seating
) -> None:
    run, reporter = Path(job.recipe.output), reporter if seating.rank == 0 else Silent()
    with join(job.recipe.train, seating) as world, output.claimed(run, world), memory_advice(job):
        _check_one_layout(job, world)
        resume, damaged = last_good(run, reporter, world)
        frozen = world.on_first(lambda: origins(job.assembly))
        start = inherited(job.assembly, world, reporter) if job.recipe.start_from and not resume else None
        if resume:
            world.on_first(lambda: check_resumable(job, resume, frozen, allow_changes, reporter))
        output.begin(run, job, template, rows, damaged, world)

        trainer = Trainer(job, world, reporter, resume, start)
        reporter.note(_opening(trainer, resumed=resume is not None))
        trainer.train(run, frozen)
        signal = max(world.gather(trainer.request.signal)) if trainer.leaving else 0
    if signal:
        reporter.note(f"Stopped after step {trainer.progress.step} of {trainer.steps}; the same command resumes")
        raise Stopped(signal)


def _check_one_layout(job: Job, world: World) -> None:
    """Under torchrun, each rank has read the recipe and planned by itself."""
    own = hashlib.sha256(repr(job.setup().settings()).encode()).digest()[:8]
    layouts = world.gather(own)
    if odd := [rank for rank, theirs in enumerate(layouts) if theirs != layouts[0]]:
        raise MotleyError(
            f"rank {odd[0]} has another layout than rank 0. Give all machines one recipe, and with layout: auto on "
            "unlike GPUs, set train.hardware"
        )


def _opening(trainer: Trainer, resumed: bool) -> str:
    done, steps, world = trainer.progress.step, trainer.steps, trainer.world
    if resumed and done >= steps:
        run = trainer.job.recipe.output
        return f"{run} is at step {done} already; raise train.steps to go on, or choose another output"
    start = f"Resuming after step {done} of {steps}" if resumed else f"Training {counted(steps, 'step')}"
    precision = "fp32" if world.dtype.itemsize == 4 else "fp8" if trainer.settings.precision == "fp8" else "bf16"
    return f"{start} on {counted(world.everyone.size, 'rank')} ({world.device.type}, {precision})"

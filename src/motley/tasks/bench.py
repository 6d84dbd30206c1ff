"""Measure a recipe's best layouts, beside what the planner predicts for them."""

import gc
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from statistics import mean, median
from time import perf_counter
from typing import Any

import torch

from motley import plugins
from motley import recipe as recipes
from motley.engine.auto_layout import Planning
from motley.engine.input.feed import Feed
from motley.engine.job import Job
from motley.engine.logging.reporter import Reporter, Silent
from motley.engine.runtime.out_of_memory import memory_advice
from motley.engine.runtime.start import Start
from motley.engine.runtime.world import LaunchInfo, device_type, join
from motley.engine.trainer import Trainer
from motley.errors import MotleyError, OutOfMemory, counted
from motley.planner.cost.prediction import Prediction
from motley.recipe import RecipeLike
from motley.tasks.plan import Planned, hardware_for, planned

WARM_UP = 3  # steps


@dataclass(frozen=True)
class Benched:
    """A layout that `motley.bench` has run."""

    predicted: Planned
    tokens_per_s: float | None = None  # measured; None if it ran out of memory
    step_s: float | None = None
    peak_gib: float | None = None


def bench(
    recipe: RecipeLike,
    overrides: Iterable[str] = (),
    *,
    nproc: int | None = None,
    hardware: str | os.PathLike[str] | None = None,
    top: int = 3,
    steps: int = 8,
    reporter: Reporter | None = None,
) -> list[Benched]:
    """Trains `steps` steps after a warm-up in each of the `top` layouts, and in the recipe's own. Nothing is saved.

    It runs on `nproc` new processes, as one of torchrun's, or else on all the GPUs of this machine.
    """
    if top < 0 or steps < 1:
        raise MotleyError(f"--top must be at least 0 and --steps at least 1, not {top} and {steps}")
    loaded = recipes.load(recipe, [*overrides, f"train.steps={WARM_UP + steps}"])
    gpus = torch.cuda.device_count() if loaded.train.device != "cpu" else 0
    start = Start.of(nproc, reporter, default=max(gpus, 1))
    reporter = start.reporter
    device = device_type(loaded.train, start.local_size)
    loaded = recipes.load(loaded, [f"train.device={device}"])
    plugins.load(loaded.plugins)
    machine = hardware_for(loaded, hardware, False, reporter)
    with start.preparing():
        planning = Planning.of(loaded, machine, reporter)
        planning.assembly.check_weights()

    found, as_written = planning.candidates(start.ranks, max(top, 1), reporter)
    chosen = [prediction for place, prediction in enumerate(found) if place < top or prediction is as_written]
    results = []
    for prediction in chosen:
        expected = planned(prediction, machine, prediction is as_written)
        reporter.note(f"Running {counted(WARM_UP + steps, 'step')} of {expected.layout}")
        results.append(_benched(planning, prediction, expected, start))
    return results


def _benched(planning: Planning, prediction: Prediction, expected: Planned, start: Start) -> Benched:
    try:
        work = partial(measure, planning.job(prediction.setup))
        tokens_per_s, step_s, peak_gib = start.run(work, planning.assembly.recipe.plugins)
    except OutOfMemory:
        if start.launch_info:  # under torchrun, the other ranks cannot be restarted for the next layout
            raise
        return Benched(expected)
    return Benched(expected, tokens_per_s, step_s, peak_gib)


def measure(job: Job, launch_info: LaunchInfo) -> tuple[float, float, float]:
    """Runs on every rank. Returns tokens a second, the seconds of a step, and the fullest rank's GiB."""
    with join(job.recipe.train, launch_info) as world, memory_advice(job):
        gc.collect()  # frees the model of the layout before
        if world.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        trainer = Trainer(job, world, Silent())
        with trainer.feed() as feed:
            steps = timed_steps(trainer, feed, trainer.steps)[WARM_UP:]
    # The median, since a step after the warm-up may still meet a pack that makes it compile again.
    tokens_per_s = median(step["tokens_per_s"] for step in steps)
    step_s = mean(step["tokens"] for step in steps) / tokens_per_s
    return tokens_per_s, step_s, steps[-1]["peak_gib"]


def timed_steps(trainer: Trainer, feed: Feed, count: int) -> list[dict[str, Any]]:
    """Runs `count` steps and returns their metrics.

    A step is timed from the end of the one before. As in `train`, the device may still be updating at that moment.
    """
    steps = []
    previous_end = perf_counter()
    for inputs in islice(feed, count):
        metrics = trainer.step(inputs, feed)
        end = perf_counter()
        steps.append({**metrics, "tokens_per_s": metrics["tokens"] / (end - previous_end)})
        previous_end = end
    return steps

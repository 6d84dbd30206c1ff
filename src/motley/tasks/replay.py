"""A job's steps on its ranks, which write down their gradients and weights, and again in one process to compare."""

import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from motley.engine import launch
from motley.engine.job import Job
from motley.engine.pieces import Pieces, write_pieces
from motley.engine.report import Silent
from motley.engine.trainer import Trainer
from motley.engine.weights import Weight
from motley.engine.world import Seating, join
from motley.recipe.changes import for_one_process
from motley.schedule.topology import arrange
from motley.tasks.comparison import Comparison, Difference, worst

Snapshot = dict[str, list[tuple[Weight, Tensor]]]  # by part
Observer = Callable[[str, int, Snapshot], None]  # takes `gradients` or `weights`, and the step


def alone(job: Job) -> Job:
    recipe = for_one_process(job.recipe)
    return replace(job, assembly=replace(job.assembly, recipe=recipe), topology=arrange(recipe, 1))


def against_one_process(job: Job, tolerance: float, shaken: bool = False) -> Comparison:
    """With `shaken`, the job's ranks begin with weights that differ in their last bit."""
    found: dict[str, dict[str, dict[int, Difference]]] = defaultdict(lambda: defaultdict(dict))

    def compare(kind: str, step: int, snapshot: Snapshot) -> None:
        """A step that is planned again for bad media is seen twice; as in the ranks' files, the second stands."""
        others = Pieces(Path(folder).glob(f"{kind}-{step}-*"))
        for part, tensors in snapshot.items():
            found[kind][part][step] = worst(kind, tensors, others, step)

    with tempfile.TemporaryDirectory(prefix="motley-verify-") as folder:
        theirs = launch.launch(partial(record, job, Path(folder), shaken), job.topology.world)
        steps = list(zip(_run(alone(job), Seating(), compare), theirs, strict=True))
    losses, norms = (tuple((one[key], other[key]) for one, other in steps) for key in ("loss", "grad_norm"))
    largest = {kind: {part: max(by.values()) for part, by in parts.items()} for kind, parts in found.items()}
    return Comparison(losses, norms, largest["gradients"], largest["weights"], tolerance)


def record(job: Job, folder: Path, shaken: bool, seating: Seating) -> list[dict[str, Any]]:
    """One rank. Every copy of a weight is written, so that copies that have drifted apart are found."""

    def write(kind: str, step: int, snapshot: Snapshot) -> None:
        pieces = [(weight.name, weight.box, tensor) for tensors in snapshot.values() for weight, tensor in tensors]
        write_pieces(folder, f"{kind}-{step}-{seating.rank}", pieces)

    return _run(job, seating, write, shaken)


def _run(job: Job, seating: Seating, observe: Observer, shaken: bool = False) -> list[dict[str, Any]]:
    with join(job.recipe.train, seating) as world:
        trainer, metrics = Trainer(job, world, Silent()), list[dict[str, Any]]()
        if shaken:
            _shake(trainer)

        def show(kind: str, step: int) -> None:
            def read(weight: Weight) -> tuple[Weight, Tensor]:
                return weight, weight.gradient() if kind == "gradients" else weight.value()

            snapshot: Snapshot = defaultdict(list)
            for part in trainer.optimizer.parts:
                snapshot[part.spec.name] += map(read, part.trained if kind == "gradients" else part.changing)
            observe(kind, step, snapshot)

        with trainer.feed() as feed:
            for step, inputs in enumerate(feed, start=1):
                metrics.append(trainer.step(inputs, feed, partial(show, "gradients", step)))
        show("weights", len(metrics))
        return metrics


def _shake(trainer: Trainer) -> None:
    """Change every weight by about one unit in the last place of the precision that the model computes in."""
    world = trainer.world
    generator, unit = torch.Generator(world.device).manual_seed(0), torch.finfo(world.dtype).eps
    for weight in (weight for part in trainer.rank.parts.values() for weight in part.weights):
        if not (value := weight.value()).is_floating_point():
            continue
        value += value * torch.empty_like(value).uniform_(-unit, unit, generator=generator)
        weight.publish()

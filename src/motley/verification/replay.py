"""A job's steps on its ranks, which write down their gradients and weights, and again in one process to compare.

The one process works out its own gradients, compares them, and then makes its update from the layout's. It compares
that update, and goes on from the layout's weights. So the two never drift apart by rounding: every step is compared as
strictly as the first, and an update only with what the same gradients should have given.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from motley.engine.checkpoint.pieces import Piece, Pieces, write_pieces
from motley.engine.input.collate import StepInputs
from motley.engine.job import Job
from motley.engine.logging.reporter import Silent
from motley.engine.model.routers import Routers
from motley.engine.runtime.world import LaunchInfo, join
from motley.engine.trainer import Trainer
from motley.models.blueprint import whole
from motley.recipe.changes import for_one_process
from motley.schedule.topology import arrange
from motley.verification.comparison import Comparison, Difference, Kind, distance, last_place, relative, scales

SHAKES = 3  # of the weights, for each step whose rounding is measured
BITS = {2: torch.int16, 4: torch.int32}  # by the bytes of a value

Group = tuple[str, list[Piece]]  # a part's name, and tensors of it that are of one kind


def alone(job: Job) -> Job:
    recipe = for_one_process(job.recipe)
    return replace(job, assembly=replace(job.assembly, recipe=recipe), topology=arrange(recipe, 1))


def record(job: Job, folder: Path, launch_info: LaunchInfo) -> list[dict[str, Any]]:
    """One rank of the layout. Every copy of a weight is written, so that copies that have drifted apart are found."""
    with join(job.recipe.train, launch_info) as world:
        trainer, metrics = Trainer(job, world, Silent()), []

        def write(kind: Kind, step: int) -> None:
            groups = _gradients(trainer) if kind == Kind.GRADIENT else _weights(trainer)
            write_pieces(folder, f"{kind}-{step}-{world.rank}", [piece for _, pieces in groups for piece in pieces])

        with trainer.feed() as feed:
            for step, inputs in enumerate(feed, start=1):
                metrics.append(trainer.step(inputs, feed, partial(write, Kind.GRADIENT, step)))
                write(Kind.UPDATE, step)
        return metrics


def compare(job: Job, folder: Path, recorded: list[dict[str, Any]], measure_rounding: bool = False) -> Comparison:
    """Runs the recorded steps in this process. The differences have no limits yet."""
    losses, differences = [], list[Difference]()
    with join(job.recipe.train, LaunchInfo()) as world:
        trainer = Trainer(alone(job), world, Silent())
        with trainer.feed() as feed:
            for theirs, inputs in zip(recorded, feed, strict=True):
                step = _ReferenceStep(trainer, folder)
                ours = step.run(inputs, measure_rounding)
                losses.append((ours["loss"], theirs["loss"]))
                # A small loss is a difference of logits that are not small, and has their rounding.
                for kind, key, least in ((Kind.LOSS, "loss", 1.0), (Kind.NORM, "grad_norm", 0.0)):
                    size = relative(abs(ours[key] - theirs[key]), max(abs(ours[key]), least))
                    differences.append(Difference(kind, step.number, size))
                differences += (*step.gradients, *step.compare_and_adopt_updates())
    return Comparison(tuple(losses), tuple(differences))


class _ReferenceStep:
    """One step of the one process."""

    def __init__(self, trainer: Trainer, folder: Path) -> None:
        self.trainer, self.folder, self.number = trainer, folder, trainer.progress.step + 1
        self.gradients: list[Difference] = []
        self._before = _copies(_weights(trainer))
        self._shaken: list[dict[str, Tensor]] = []

    def run(self, inputs: StepInputs, measure_rounding: bool) -> dict[str, Any]:
        if measure_rounding:
            self._shaken = [self._shaken_gradients(inputs, seed) for seed in range(SHAKES)]
        return self.trainer.step(inputs, observe=self._compare_and_adopt_gradients)

    def _recorded(self, kind: Kind) -> Pieces:
        return Pieces(self.folder.glob(f"{kind}-{self.number}-*"))

    def _compare_and_adopt_gradients(self) -> None:
        """A step that is planned again for bad media comes here twice. As in the ranks' files, the second stands."""
        theirs, self.gradients = self._recorded(Kind.GRADIENT), []
        for part, pieces in _gradients(self.trainer):
            for (name, _, ours), scale in zip(pieces, scales([tensor for _, _, tensor in pieces]), strict=True):
                size = relative(distance(ours, theirs, name), scale)
                moves = (relative((shaken[name] - ours.cpu()).norm().item(), scale) for shaken in self._shaken)
                rounding = max(moves, default=None)
                self.gradients.append(Difference(Kind.GRADIENT, self.number, size, part, name, rounding=rounding))
                _adopt(ours, theirs, name)

    def compare_and_adopt_updates(self) -> Iterator[Difference]:
        """Each relative to the update itself. Storing a weight in fp32 may round it by one place either way."""
        theirs = self._recorded(Kind.UPDATE)
        for part, pieces in _weights(self.trainer):
            updates = [after.cpu().double() - self._before[name] for name, _, after in pieces]
            for (name, _, after), scale in zip(pieces, scales(updates), strict=True):
                size = relative(distance(after, theirs, name, last_place(after)), scale)
                yield Difference(Kind.UPDATE, self.number, size, part, name)
                _adopt(after, theirs, name)
        for held in self.trainer.rank.parts.values():
            for weight in held.trained:
                weight.publish()

    def _shaken_gradients(self, inputs: StepInputs, seed: int) -> dict[str, Tensor]:
        """Those of weights that differ in their last bit. The trainer is left as it was."""
        with _last_bits_flipped(self.trainer, seed):
            self.trainer.rank.executor.run(inputs)
        gradients = _copies(_gradients(self.trainer))
        for part in self.trainer.rank.parts.values():
            part.forget_step()
        return gradients


def _adopt(ours: Tensor, theirs: Pieces, name: str) -> None:
    for box, piece in theirs.each(name):
        ours[box] = piece


def _gradients(trainer: Trainer) -> list[Group]:
    """With the routers' loads, which are to their selection biases what gradients are to weights."""
    gradients, loads = defaultdict(list), defaultdict(list)
    for part in trainer.rank.parts.values():
        for weight in part.trained:
            gradients[part.spec.name].append((weight.name, weight.box, weight.gradient()))
        if isinstance(part.routers, Routers):
            for layer, counts in part.routers.bias_loads().items():
                loads[part.spec.name].append((f"{part.spec.name}.layers.{layer}.load", whole(counts.shape), counts))
    return [*gradients.items(), *loads.items()]


def _weights(trainer: Trainer) -> list[Group]:
    weights = defaultdict(list)
    for part in trainer.rank.parts.values():
        for weight in part.changing:
            weights[part.spec.name].append((weight.name, weight.box, weight.value()))
    return list(weights.items())


def _copies(groups: list[Group]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for _, pieces in groups for name, _, tensor in pieces}


@contextmanager
def _last_bits_flipped(trainer: Trainer, seed: int) -> Iterator[None]:
    """In half of the values that the model computes with, chosen at random. The same flips then undo it."""

    def flip() -> None:
        generator = torch.Generator(trainer.world.device).manual_seed(seed)
        for part in trainer.rank.parts.values():
            for parameter in part.network.parameters():
                bits = parameter.data.view(BITS[parameter.element_size()])
                bits ^= torch.empty_like(bits).random_(2, generator=generator)

    flip()
    yield
    flip()

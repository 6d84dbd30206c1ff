"""A job's steps on its ranks, which write down their gradients and weights, and again in one process to compare.

The one process works out its own gradients, compares them, and then makes its update from the layout's. It compares
that update, and goes on from the layout's weights. So the two never drift apart by rounding: every step is compared as
strictly as the first, and an update only with what the same gradients should have given.

Muon's iteration magnifies a last bit several hundred times. So the one process clips by the layout's norm, which is
compared apart, and both sides iterate in float64.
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

PERTURBATIONS = 3  # of the weights, for each step whose rounding is measured
INTEGER_TYPES = {2: torch.int16, 4: torch.int32}  # by the bytes of a value
LOSS_FLOOR = 1.0  # a small loss is a difference of logits that are not small, and has their rounding

TensorGroup = tuple[str, list[Piece]]  # a part's name, and tensors of it that are of one kind


def alone(job: Job) -> Job:
    """The same job for one process."""
    recipe = for_one_process(job.recipe)
    return replace(job, assembly=replace(job.assembly, recipe=recipe), topology=arrange(recipe, 1))


def record(job: Job, folder: Path, launch_info: LaunchInfo) -> list[dict[str, Any]]:
    """Runs one rank of the layout, writes its gradients and weights into `folder`, and returns the steps' metrics.

    Every replica of a weight is written, so that replicas that have drifted apart are found.
    """
    with join(job.recipe.train, launch_info) as world:
        trainer = Trainer(job, world, Silent())
        trainer.optimizer.orthogonalise_in(torch.float64)

        def write(kind: Kind, step: int) -> None:
            groups = _gradients(trainer) if kind == Kind.GRADIENT else _weights(trainer)
            write_pieces(folder, f"{kind}-{step}-{world.rank}", [piece for _, pieces in groups for piece in pieces])

        metrics = []
        with trainer.feed() as feed:
            for step, inputs in enumerate(feed, start=1):
                metrics.append(trainer.step(inputs, feed, observe=partial(write, Kind.GRADIENT, step)))
                write(Kind.UPDATE, step)
        return metrics


def compare(job: Job, folder: Path, recorded: list[dict[str, Any]], measure_rounding: bool = False) -> Comparison:
    """Runs the recorded steps in this process. The differences have no limits yet."""
    losses = []
    differences: list[Difference] = []
    with join(job.recipe.train, LaunchInfo()) as world:
        trainer = Trainer(alone(job), world, Silent())
        trainer.optimizer.orthogonalise_in(torch.float64)
        with trainer.feed() as feed:
            for layout_metrics, inputs in zip(recorded, feed, strict=True):
                trainer.optimizer.given_norm = layout_metrics["grad_norm"]
                step = _ReferenceStep(trainer, folder)
                metrics = step.run(inputs, measure_rounding)
                losses.append((metrics["loss"], layout_metrics["loss"]))
                loss = _scalar_difference(metrics["loss"], layout_metrics["loss"], LOSS_FLOOR)
                norm = _scalar_difference(metrics["grad_norm"], layout_metrics["grad_norm"])
                differences.append(Difference(Kind.LOSS, step.number, loss))
                differences.append(Difference(Kind.NORM, step.number, norm))
                differences += step.gradient_differences
                differences += step.compare_and_adopt_updates()
    return Comparison(tuple(losses), tuple(differences))


def _scalar_difference(reference: float, recorded: float, floor: float = 0.0) -> float:
    """Relative to the reference, or to `floor` if that is more."""
    return relative(abs(reference - recorded), max(abs(reference), floor))


class _ReferenceStep:
    """One step of the one process, which is compared with what the layout recorded of it."""

    def __init__(self, trainer: Trainer, folder: Path) -> None:
        self.trainer = trainer
        self.folder = folder
        self.number = trainer.progress.step + 1
        self.gradient_differences: list[Difference] = []
        self._weights_before = _host_copies(_weights(trainer))
        self._perturbed_gradients: list[dict[str, Tensor]] = []

    def run(self, inputs: StepInputs, measure_rounding: bool) -> dict[str, Any]:
        """Compares the gradients, and updates from the layout's. Returns the step's metrics."""
        if measure_rounding:
            self._perturbed_gradients = [self._gradients_if_perturbed(inputs, seed) for seed in range(PERTURBATIONS)]
        return self.trainer.step(inputs, observe=self._compare_and_adopt_gradients)

    def compare_and_adopt_updates(self) -> Iterator[Difference]:
        """Each weight's difference, relative to its update. The process then goes on from the layout's weights."""
        recorded = self._recorded(Kind.UPDATE)
        for part_name, pieces in _weights(self.trainer):
            updates = [values.cpu().double() - self._weights_before[name] for name, _, values in pieces]
            for (name, _, values), scale in zip(pieces, scales(updates), strict=True):
                # Storing a weight in fp32 may round it by one place either way.
                size = relative(distance(values, recorded, name, slack=last_place(values)), scale)
                yield Difference(Kind.UPDATE, self.number, size, part_name, name)
                _adopt(values, recorded, name)
        for part in self.trainer.rank.parts.values():
            for weight in part.trained:
                weight.publish()

    def _recorded(self, kind: Kind) -> Pieces:
        return Pieces.of(self.folder.glob(f"{kind}-{self.number}-*"))

    def _compare_and_adopt_gradients(self) -> None:
        """A step that is planned again for bad media comes here twice. As in the ranks' files, the second stands."""
        recorded = self._recorded(Kind.GRADIENT)
        self.gradient_differences = []
        for part_name, pieces in _gradients(self.trainer):
            gradients = [gradient for _, _, gradient in pieces]
            for (name, _, gradient), scale in zip(pieces, scales(gradients), strict=True):
                size = relative(distance(gradient, recorded, name), scale)
                rounding = self._rounding(name, gradient, scale)
                difference = Difference(Kind.GRADIENT, self.number, size, part_name, name, rounding=rounding)
                self.gradient_differences.append(difference)
                _adopt(gradient, recorded, name)

    def _rounding(self, name: str, gradient: Tensor, scale: float) -> float | None:
        """The furthest that a perturbation of the weights moved this gradient, or None if that was not measured."""
        distances = [(perturbed[name] - gradient.cpu()).norm().item() for perturbed in self._perturbed_gradients]
        return max((relative(moved, scale) for moved in distances), default=None)

    def _gradients_if_perturbed(self, inputs: StepInputs, seed: int) -> dict[str, Tensor]:
        """The gradients of weights that differ in their last bit. The trainer is left as it was."""
        with _last_bits_flipped(self.trainer, seed):
            self.trainer.rank.executor.run(inputs)
        gradients = _host_copies(_gradients(self.trainer))
        for part in self.trainer.rank.parts.values():
            part.forget_step()
        return gradients


def _adopt(tensor: Tensor, recorded: Pieces, name: str) -> None:
    """Overwrites a whole tensor with the layout's pieces of it."""
    for box, piece in recorded.each(name):
        tensor[box] = piece


def _gradients(trainer: Trainer) -> list[TensorGroup]:
    """Each part's raw gradients; and its routers' loads, which move the selection biases as gradients move weights."""
    gradients = defaultdict(list)
    loads = defaultdict(list)
    for part in trainer.rank.parts.values():
        for weight in part.trained:
            gradients[part.spec.name].append((weight.name, weight.box, weight.gradient()))
        if isinstance(part.routers, Routers):
            for layer, counts in part.routers.bias_loads().items():
                loads[part.spec.name].append((f"{part.spec.name}.layers.{layer}.load", whole(counts.shape), counts))
    return [*gradients.items(), *loads.items()]


def _weights(trainer: Trainer) -> list[TensorGroup]:
    """Each part's weights that a step changes."""
    weights = defaultdict(list)
    for part in trainer.rank.parts.values():
        for weight in part.changing:
            weights[part.spec.name].append((weight.name, weight.box, weight.value()))
    return list(weights.items())


def _host_copies(groups: list[TensorGroup]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for _, pieces in groups for name, _, tensor in pieces}


@contextmanager
def _last_bits_flipped(trainer: Trainer, seed: int) -> Iterator[None]:
    """Flips the last bit of a random half of the values that the model computes with. The same flips then undo it."""

    def flip() -> None:
        generator = torch.Generator(trainer.world.device).manual_seed(seed)
        for part in trainer.rank.parts.values():
            for parameter in part.network.parameters():
                bits = parameter.data.view(INTEGER_TYPES[parameter.element_size()])
                bits ^= torch.empty_like(bits).random_(2, generator=generator)

    flip()
    yield
    flip()

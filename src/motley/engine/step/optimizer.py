"""The optimizer of one rank: it measures its parts' gradients, and has an update rule apply them."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from motley.engine.job import Job
from motley.engine.model.part import Part
from motley.engine.model.weights import Weight
from motley.engine.runtime.world import World
from motley.models.matrices import hidden_matrices
from motley.models.part_spec import PartSpec
from motley.optim.adamw import AdamW
from motley.optim.clipping import clip_divisor, squared_norm
from motley.optim.muon import Muon
from motley.optim.rule import RuleState, TrainedWeight, UpdateRule
from motley.parallel.groups import Group
from motley.recipe import Train

ALONE = Group((0,), 0)


def update_rule(
    spec: PartSpec,
    weights: Sequence[TrainedWeight],
    settings: Train,
    dtype: torch.dtype = torch.float32,
    peers: Group = ALONE,
) -> UpdateRule:
    """The recipe's update rule, with fresh state for these weights of a part. They may lie on the meta device."""
    if settings.optimizer == "muon":
        return Muon(weights, settings, hidden_matrices(spec), dtype, peers)
    return AdamW(weights, settings)


def _connect_stages(job: Job, world: World) -> dict[str, Group]:
    """By module, the ranks of this rank's stage, if the update rule has anything to exchange among them."""
    if job.recipe.train.optimizer != "muon":
        return {}
    learners = {spec.module for spec in job.assembly.parts().values() if spec.trains}
    return {
        module: world.groups.group(map(grid.stage, range(grid.pp)), for_all_to_all=True)
        for module, grid in job.topology.grids().items()
        if module in learners
    }


class Optimizer:
    def __init__(self, parts: Iterable[Part], job: Job, world: World) -> None:
        """All ranks call this."""
        settings = job.recipe.train
        stages = _connect_stages(job, world)
        self.parts = [part for part in parts if part.trained]
        self._rules = {
            part: update_rule(part.spec, part.trained, settings, world.dtype, stages.get(part.spec.module, ALONE))
            for part in self.parts
        }
        self._rule_of = {weight: rule for part, rule in self._rules.items() for weight in part.trained}
        self._max_grad_norm = settings.max_grad_norm
        self._device = world.device
        self.given_norm: float | None = None  # to clip by, in place of the measured one

    def state(self, weight: Weight) -> RuleState:
        return self._rule_of[weight].state(weight)

    def orthogonalise_in(self, dtype: torch.dtype) -> None:
        """Has Muon iterate in another precision than the run's."""
        for rule in self._rules.values():
            if isinstance(rule, Muon):
                rule.dtype = dtype

    def weights(self) -> Iterator[Weight]:
        """This rank's shards of all weights that train."""
        return (weight for part in self.parts for weight in part.trained)

    def squared_norms(self, modules: Collection[str]) -> dict[str, Tensor]:
        """By part, this rank's share of the squared gradient norm. `modules` are those that learn in this step."""
        squares: dict[str, Tensor] = {}
        for part in self._parts_of(modules):  # under interleaving, several stages have one name
            squares[part.spec.name] = squares.get(part.spec.name, 0) + self._squared_norm(part)
        return squares

    def step(self, modules: Collection[str], lr_factor: float, total_squared_norm: Tensor, skip: Tensor) -> None:
        """Clip and update, unless `skip` is true. Either way the gradients are dropped."""
        if self.given_norm is not None:
            total_squared_norm = torch.full_like(total_squared_norm, self.given_norm).square()
        divisor = clip_divisor(total_squared_norm, self._max_grad_norm)
        for part in self._parts_of(modules):
            self._rules[part].update(part.spec.lr * lr_factor, divisor, skip.float())
            for weight in part.trained:
                weight.forget_gradient()

    def _parts_of(self, modules: Collection[str]) -> list[Part]:
        return [part for part in self.parts if part.spec.module in modules]

    def _squared_norm(self, part: Part) -> Tensor:
        """A shard counts on its primary replica. Another replica adds nothing, unless its gradient is not finite."""
        primary = (weight.gradient_as_held() for weight in part.trained if weight.is_primary_replica)
        others = (weight.gradient_as_held() for weight in part.trained if not weight.is_primary_replica)
        return squared_norm(primary, self._device) + 0 * squared_norm(others, self._device)

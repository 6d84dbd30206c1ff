"""The optimizer of one rank: it measures its parts' gradients, and has an update rule apply them."""

from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor

from motley.engine.model.part import Part
from motley.engine.model.weights import Weight
from motley.optim.adamw import AdamW
from motley.optim.clipping import clip_divisor, squared_norm
from motley.optim.rule import TrainedWeight, UpdateRule
from motley.recipe import Train


def update_rule(weights: Iterable[TrainedWeight], settings: Train) -> UpdateRule:
    """The recipe's update rule, with fresh state for these weights. They may lie on the meta device."""
    return AdamW(weights, settings)


class Optimizer:
    def __init__(self, parts: Iterable[Part], settings: Train, device: torch.device) -> None:
        self.parts = [part for part in parts if part.trained]
        self.rule = update_rule(self.weights(), settings)
        self._max_grad_norm = settings.max_grad_norm
        self._device = device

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
        divisor = clip_divisor(total_squared_norm, self._max_grad_norm)
        for part in self._parts_of(modules):
            held = [weight for weight in part.trained if weight.value().numel()]  # FSDP may leave a rank no rows
            self.rule.update(held, part.spec.lr * lr_factor, divisor, skip.float())
            for weight in part.trained:
                weight.forget_gradient()

    def _parts_of(self, modules: Collection[str]) -> list[Part]:
        return [part for part in self.parts if part.spec.module in modules]

    def _squared_norm(self, part: Part) -> Tensor:
        """A shard counts on its primary replica. Another replica adds nothing, unless its gradient is not finite."""
        primary = (weight.gradient_as_held() for weight in part.trained if weight.is_primary_replica)
        others = (weight.gradient_as_held() for weight in part.trained if not weight.is_primary_replica)
        return squared_norm(primary, self._device) + 0 * squared_norm(others, self._device)

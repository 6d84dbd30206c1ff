"""AdamW, with weight decay on matrices only."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from motley.kernels.adamw import AdamwSettings, AdamwTensors, adamw
from motley.optim.rule import RuleState, TrainedWeight, UpdateRule
from motley.recipe import Train


class _Moments(NamedTuple):
    mean: Tensor
    square: Tensor
    updates: Tensor  # counted for each weight, since an encoder sits out steps without its items


class AdamW(UpdateRule):
    def __init__(self, weights: Iterable[TrainedWeight], settings: Train) -> None:
        self._settings = settings
        self._moments = {weight: _zero_moments(weight.value()) for weight in weights}

    def state(self, weight: TrainedWeight) -> RuleState:
        moments = self._moments[weight]
        return RuleState(
            sharded={"adam_mean": moments.mean, "adam_square": moments.square},
            scalars={"adam_updates": moments.updates},
        )

    def update(self, lr: float, clip_divisor: Tensor, skip: Tensor) -> None:
        weights = [weight for weight in self._moments if weight.value().numel()]
        matrices = [weight for weight in weights if len(weight.shape) > 1]
        vectors = [weight for weight in weights if len(weight.shape) <= 1]
        for group, weight_decay in ((matrices, self._settings.weight_decay), (vectors, 0.0)):
            settings = AdamwSettings(lr, weight_decay, self._settings.betas, self._settings.eps)
            adamw([self._tensors(weight) for weight in group], settings, clip_divisor, skip)

    def _tensors(self, weight: TrainedWeight) -> AdamwTensors:
        mean, square, updates = self._moments[weight]
        return AdamwTensors(weight.value(), weight.gradient_as_held(), mean, square, updates, weight.rounded())


def _zero_moments(value: Tensor) -> _Moments:
    return _Moments(mean=torch.zeros_like(value), square=torch.zeros_like(value), updates=value.new_zeros(()))

"""What a stage's routers do once a step: their balance loss is reported, and their selection biases move."""

import torch
from torch import Tensor

from motley.models.blocks.router import Router
from motley.models.decoder import Decoder
from motley.parallel.groups import Group


class Routers:
    def __init__(self, decoder: Decoder, stage: Group, balance: float, bias_rate: float) -> None:
        self.loads, self.stage, self.bias_rate = decoder.loads, stage, bias_rate
        self.by_layer = {
            name: router
            for name, layer in decoder.layers.items()
            for router in layer.modules()
            if isinstance(router, Router)
        }
        for router in self.by_layer.values():
            router.balance = balance

    def finish(self) -> None:
        """From here on, the loads are those of the whole step on all replicas."""
        self.stage.sum_(list(self.loads.values()))

    def balance_loss(self) -> Tensor | float:
        """The stage's, on one of its ranks."""
        return sum(load[-1] for load in self.loads.values()) if self.stage.index == 0 else 0.0

    def tokens(self) -> dict[int, Tensor]:
        """By layer, those of each expert; on one of the stage's ranks."""
        return {int(name): load[:-1] for name, load in self.loads.items() if self.stage.index == 0}

    def update(self, stop: Tensor) -> None:
        """An expert with more tokens than the mean becomes a little less likely to be chosen."""
        for name, load in self.loads.items():
            if self.bias_rate and (bias := self.by_layer[name].selection_bias) is not None:
                counts = load[:-1]
                bias += torch.where(stop, 0.0, self.bias_rate * (counts.sum() - counts * len(counts)).sign())
        self.loads.clear()

"""What a stage's routers do once a step: their balance loss is reported, and their selection biases move."""

from typing import cast

import torch
from torch import Tensor

from motley.models.blocks.router import Router
from motley.models.llm.decoder import Decoder
from motley.models.llm.fallback import Fallback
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
        for name, counts in self.bias_loads().items():
            bias = cast(Tensor, self.by_layer[name].selection_bias)
            bias += torch.where(stop, 0.0, self.bias_rate * (counts.sum() - counts * len(counts)).sign())
        self.forget_step()

    def bias_loads(self) -> dict[str, Tensor]:
        """By layer, the tokens of each expert, where a selection bias follows them."""
        moving = (name for name in self.loads if self.bias_rate and self.by_layer[name].selection_bias is not None)
        return {name: self.loads[name][:-1] for name in moving}

    def forget_step(self) -> None:
        self.loads.clear()


class FallbackRouters:
    """The same for a model that transformers runs, of whose routers only the balance loss is known."""

    def __init__(self, model: Fallback, balance: float) -> None:
        self.model = model
        model.balance = balance

    def finish(self) -> None:
        """Each rank reports its own share."""

    def balance_loss(self) -> Tensor | float:
        return self.model.balance_loss

    def tokens(self) -> dict[int, Tensor]:
        return {}

    def update(self, stop: Tensor) -> None:
        self.forget_step()

    def forget_step(self) -> None:
        self.model.balance_loss = 0.0

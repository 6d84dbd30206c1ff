"""A stage's routers over one step: their loads are summed, their balance loss is reported, their biases move."""

from collections.abc import Mapping

import torch
from torch import Tensor

from motley.models.blocks.router import Router
from motley.models.blueprint import Network
from motley.models.llm.decoder import Decoder
from motley.models.llm.fallback import ALL_LAYERS, Fallback
from motley.parallel.groups import Group


class Routers:
    def __init__(self, selection_biases: Mapping[int, Tensor], group: Group, bias_rate: float) -> None:
        """`selection_biases` are by layer. The ranks of `group` sum their loads, and the first reports them."""
        self._selection_biases = selection_biases if bias_rate else {}
        self._group = group
        self._bias_rate = bias_rate
        self.loads: dict[int, Tensor] = {}  # by layer: each expert's tokens, and then the balance loss

    def add(self, loads: Mapping[int, Tensor]) -> None:
        """Those of one pack."""
        for layer, load in loads.items():
            self.loads[layer] = self.loads.get(layer, 0) + load.double()

    def finish(self) -> None:
        """From here on, the loads are those of the whole step on all ranks of the group."""
        self._group.sum_(list(self.loads.values()))

    def balance_loss(self) -> Tensor | float:
        """This rank's term of the step's."""
        return sum(load[-1] for load in self.loads.values()) if self._group.index == 0 else 0.0

    def tokens(self) -> dict[int, Tensor]:
        """Each expert's, in the layers that this rank reports."""
        if self._group.index > 0:
            return {}
        return {layer: load[:-1] for layer, load in self.loads.items() if layer != ALL_LAYERS}

    def bias_loads(self) -> dict[int, Tensor]:
        """Each expert's tokens, in the layers whose selection bias follows them."""
        return {layer: load[:-1] for layer, load in self.loads.items() if layer in self._selection_biases}

    def update(self, skip: Tensor) -> None:
        """An expert with more tokens than the mean becomes a little less likely to be chosen."""
        for layer, tokens in self.bias_loads().items():
            below_mean = tokens.sum() - tokens * len(tokens)
            self._selection_biases[layer].add_(torch.where(skip, 0.0, self._bias_rate * below_mean.sign()))
        self.forget_step()

    def forget_step(self) -> None:
        self.loads.clear()


def routers_of(network: Network, stage: Group, balance_factor: float, bias_rate: float) -> Routers | None:
    """Tells the network's routers the factor of their balance loss. None if it has none."""
    if isinstance(network, Fallback) and network.top_k:
        network.balance_factor = balance_factor
        return Routers({}, stage, bias_rate)
    if not isinstance(network, Decoder) or not network.has_experts:
        return None
    selection_biases = {}
    for number, layer in network.layers.items():
        for router in layer.modules():
            if isinstance(router, Router):
                router.balance_factor = balance_factor
                if router.selection_bias is not None:
                    selection_biases[int(number)] = router.selection_bias
    return Routers(selection_biases, stage, bias_rate)

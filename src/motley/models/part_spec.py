"""One part of a model, described: its blueprint, and how it trains."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from motley.models.blueprint import Blueprint, Fill, Network, Shape, seed_for
from motley.models.lora import add_adapters, fresh_adapter
from motley.models.quantization import QuantizedFill, quantizable_weights
from motley.models.weight_formats import WeightFormat
from motley.recipe import Lora
from motley.recipe.schema import Recompute, Training


@dataclass(frozen=True)
class PartSpec:
    """The LLM, an encoder or a projector. Its name begins the names of its weights."""

    name: str
    module: str  # whose ranks it lives on
    blueprint: Blueprint
    train: Training
    lr: float
    seed: int
    lora: Lora | None = None
    recompute: Recompute = "none"
    offload: bool = False  # the inputs that its recomputed layers keep wait in host memory
    balance_loss: float = 0.0
    router_bias_rate: float = 0.0
    weight_format: type[WeightFormat] = WeightFormat  # of its blocks' linear layers
    pretrained: bool = True  # its weights start from a model's files

    @property
    def trains(self) -> bool:
        return self.train != "frozen"

    def skeleton(self, **stage: Any) -> Network:
        """On the meta device, with adapters, and with gradients for exactly the weights that train."""
        network = self.blueprint.build(**stage)
        if self.lora:
            add_adapters(network, self.lora)
        roles = network.roles()
        for name, parameter in network.named_parameters():
            is_chosen = self.train == "full" or roles[name].is_adapter
            parameter.requires_grad_(is_chosen and self.blueprint.trains(self.blueprint.stable_name(name)))
        return network

    @cached_property
    def adapter_names(self) -> frozenset[str]:
        """The stable names of its LoRA weights."""
        roles = self.skeleton().roles() if self.lora else {}
        return frozenset(self.blueprint.stable_name(name) for name, role in roles.items() if role.is_adapter)

    @cached_property
    def quantized_names(self) -> frozenset[str]:
        """The stable names of the weights that it holds in nf4."""
        names = quantizable_weights(self.skeleton()) if self.weight_format.is_packed else []
        return frozenset(map(self.blueprint.stable_name, names))

    def initial(self, name: str, shape: Shape) -> tuple[Fill, bool]:
        """The first values of the weight with this stable name, and whether they come from the model's files."""
        seed = seed_for(self.seed, f"{self.name}.{name}")
        if name in self.adapter_names:
            return fresh_adapter(name, shape, seed), False
        stored = self.blueprint.pretrained(name, shape)
        fill = stored or self.blueprint.fresh(name, shape, seed)
        return QuantizedFill(fill) if name in self.quantized_names else fill, stored is not None

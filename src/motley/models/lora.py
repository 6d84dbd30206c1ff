"""LoRA: adding adapters to a network, and their first values."""

import math

from motley.models.blueprint import Fill, Network, Shape, constant, normal
from motley.models.linear import adopt_linears, meta_parameter
from motley.recipe import Lora


def add_adapters(network: Network, lora: Lora) -> None:
    """An adapter on every linear layer of every block."""
    for block in network.blocks():
        for linear in adopt_linears(block).values():
            outputs, inputs = linear.weight.T.shape if linear.transposed else linear.weight.shape
            linear.lora_a = meta_parameter(lora.rank, inputs)
            linear.lora_b = meta_parameter(outputs, lora.rank)
            linear.lora_scale = lora.alpha / lora.rank


def fresh_adapter(name: str, shape: Shape, seed: int) -> Fill:
    """B starts at zero, so the model starts as it was. A has the variance of torch's default for linear layers."""
    if name.endswith("lora_a"):
        return normal(shape, 1 / math.sqrt(3 * shape[1]), seed)
    return constant(0.0)

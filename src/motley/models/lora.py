"""LoRA: which layers of a network get adapters, their first values, and merging them."""

import math
import re

import torch
from torch import Tensor, nn

from motley.models.blocks.moe import Experts
from motley.models.blueprint import Box, Fill, Network, Shape, constant, normal
from motley.models.linear import adopt_linears, meta_parameter
from motley.recipe import Lora

# transformers' layers do not describe themselves, so their linear layers go by their paths. The first match counts.
TARGETS_BY_PATH = (
    ("mlp", re.compile(r"mlp|feed_?forward|ffn|moe|shared_expert|^fc\d|^intermediate\.|^output\.")),
    ("attention", re.compile(r"attn|attention|mixer|mamba|temporal|^conv\.")),
)


def add_adapters(network: Network, lora: Lora) -> None:
    """An adapter on each linear layer of every block, or on those that `lora.targets` chooses.

    Routed experts get theirs only if it names them.
    """
    if "experts" in (lora.targets or ()):
        for experts in routed_experts(network).values():
            experts.add_adapters(lora.rank, lora.alpha / lora.rank)
    for block in network.blocks():
        for path, linear in adopt_linears(block).items():
            if lora.targets is not None and target_of(block, path) not in lora.targets:
                continue
            outputs, inputs = linear.weight.T.shape if linear.transposed else linear.weight.shape
            linear.lora_a = meta_parameter(lora.rank, inputs)
            linear.lora_b = meta_parameter(outputs, lora.rank)
            linear.lora_scale = lora.alpha / lora.rank


def routed_experts(network: Network) -> dict[str, Experts]:
    """By path, those that can have adapters."""
    return {path: module for path, module in network.named_modules() if isinstance(module, Experts)}


def target_of(layer: nn.Module, path: str) -> str | None:
    """The entry of `lora.targets` that chooses a linear layer. Motley's own layers say so in `lora_target`."""
    if declared := getattr(layer, "lora_target", None):
        return declared(path)
    return next((target for target, pattern in TARGETS_BY_PATH if pattern.search(path)), None)


def fresh_adapter(name: str, shape: Shape, seed: int) -> Fill:
    """B starts at zero, so the model starts as it was. A has the variance of torch's default for linear layers."""
    if name.endswith("lora_a"):
        return normal(shape, 1 / math.sqrt(3 * shape[1]), seed)
    return constant(0.0)


def with_adapter(weight: Tensor, a: Tensor, b: Tensor, scale: float, transposed: bool) -> Tensor:
    """`weight + scale × B @ A`. A `transposed` weight is [inputs, outputs]."""
    delta = scale * b @ a
    if transposed:
        delta = delta.T
    return torch.where(delta == 0, weight, weight + delta)  # adding zero would turn -0.0 into 0.0


def with_expert_adapters(weight: Tensor, box: Box, read_a: Fill, read_b: Fill, lora: Lora, outputs: int) -> Tensor:
    """The same for a `box` of routed experts' weight, in which each expert has `outputs` rows."""
    rows, inputs = box
    merged = torch.empty_like(weight)
    for expert in range(rows.start // outputs, math.ceil(rows.stop / outputs)):
        start = max(rows.start, expert * outputs)
        stop = min(rows.stop, (expert + 1) * outputs)
        a = read_a((slice(expert * lora.rank, (expert + 1) * lora.rank), inputs))
        b = read_b((slice(start, stop), slice(0, lora.rank)))
        in_box = slice(start - rows.start, stop - rows.start)
        merged[in_box] = with_adapter(weight[in_box], a, b, lora.alpha / lora.rank, transposed=False)
    return merged

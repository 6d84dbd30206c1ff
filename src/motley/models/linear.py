"""A linear layer that can carry a LoRA adapter and be split over ranks."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from motley.kernels.fp8 import Fp8Tensor, fp8_linear
from motley.models.blueprint import Fill, Network, Shape, constant, normal
from motley.models.parallel_hooks import ParallelHooks
from motley.recipe import Lora

ADAPTERS = ("lora_a", "lora_b")


class Linear(nn.Module):
    lora_a: nn.Parameter | None  # [rank, inputs]
    lora_b: nn.Parameter | None  # [outputs, rank]

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, transposed: bool = False) -> None:
        super().__init__()
        self.weight, self.bias, self.transposed = weight, bias, transposed
        for name in ADAPTERS:
            self.register_parameter(name, None)
        self.lora_scale = 0.0
        self.adds_bias = True  # where partial results are summed, one rank alone adds it
        self.hooks = ParallelHooks()
        self.fp8 = False
        self.quantized: Fp8Tensor | None = None  # for this step; side by side, the first holds those of all

    @staticmethod
    def sized(inputs: int, outputs: int, bias: bool) -> "Linear":
        return Linear(blank(outputs, inputs), blank(outputs) if bias else None)

    def is_bare(self) -> bool:
        """Whether it is only a matmul with its weight, which a fused kernel can take over."""
        return self.bias is None and self.lora_a is None and not self.fp8

    def forward(self, x: Tensor) -> Tensor:
        # A factor of zero keeps the bias in the graph, which must be the same on all ranks.
        bias = self.bias if self.bias is None or self.adds_bias else self.bias * 0
        if self.fp8:
            y = fp8_linear(x, [self.weight], bias, self.quantized)
        else:
            y = F.linear(x, self.weight.T if self.transposed else self.weight, bias)
        if self.lora_a is not None and self.lora_b is not None:
            y = y + F.linear(F.linear(x, self.lora_a) * self.lora_scale, self.lora_b)
        return self.hooks.scatter(y)


def blank(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"))


def run_as_one(first: Linear) -> bool:
    """Whether projections of one input are one matmul. Compiled they are, since narrow ones leave a GPU idle."""
    return (torch.compiler.is_compiling() or first.fp8) and first.lora_a is None


def side_by_side(x: Tensor, *linears: Linear) -> tuple[Tensor, ...]:
    if not run_as_one(linears[0]):
        return tuple(linear(x) for linear in linears)
    return jointly(x, *linears).split([linear.weight.shape[0] for linear in linears], dim=-1)


def jointly(x: Tensor, *linears: Linear) -> Tensor:
    first, weights = linears[0], [linear.weight for linear in linears]
    biases: list[Tensor] = [linear.bias for linear in linears if linear.bias is not None]
    bias = torch.cat(biases) if biases else None
    return fp8_linear(x, weights, bias, first.quantized) if first.fp8 else F.linear(x, torch.cat([*weights]), bias)


def adopt_linears(block: nn.Module) -> dict[str, Linear]:
    """Put a `Linear` in place of each of transformers' own in `block`, under the same names. Returns them all."""
    for name, module in list(block.named_modules()):
        if type(module) in (nn.Linear, Conv1D):
            block.set_submodule(name, Linear(module.weight, module.bias, type(module) is Conv1D))
    return {name: module for name, module in block.named_modules() if isinstance(module, Linear)}


def add_adapters(network: Network, lora: Lora) -> None:
    """LoRA on every linear layer of every block."""
    for block in network.blocks():
        for linear in adopt_linears(block).values():
            outputs, inputs = linear.weight.shape[:: -1 if linear.transposed else 1]
            linear.lora_a, linear.lora_b = blank(lora.rank, inputs), blank(outputs, lora.rank)
            linear.lora_scale = lora.alpha / lora.rank


def fresh_adapter(name: str, shape: Shape, seed: int) -> Fill:
    """B starts at zero, so the model starts as it was; A has the variance of torch's default for linear layers."""
    return normal(shape, 1 / math.sqrt(3 * shape[1]), seed) if name.endswith("lora_a") else constant(0.0)

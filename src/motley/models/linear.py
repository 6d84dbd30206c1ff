"""A linear layer that can carry a LoRA adapter, hold its weight in another format, and be split over ranks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from motley.kernels.lora import Adapter, frozen_linear, joined_adapter
from motley.kernels.main_grad import with_main_grad
from motley.models.blueprint import Role
from motley.models.parallel_hooks import ParallelHooks
from motley.models.weight_formats import WeightFormat, stacked

ADAPTERS = ("lora_a", "lora_b")  # what the names of an adapter's weights end in, in checkpoints too
FUSED_MIN_NUMEL = 2**23  # a smaller weight's gradient has too few tiles to hide their addition to the sum


class FusedGradients(nn.Module):
    """A module whose kernels can add its weights' gradients straight to their `MainGrad`s.

    They do once the engine has given it an anchor, which `kernels/main_grad` explains.
    """

    def __init__(self) -> None:
        super().__init__()
        self.anchor: Tensor | None = None


class Linear(FusedGradients):
    parameter_roles = tuple((name, Role.ADAPTER) for name in ADAPTERS)

    lora_a: nn.Parameter | None  # [rank, inputs]
    lora_b: nn.Parameter | None  # [outputs, rank]

    def __init__(
        self, weight: nn.Parameter, bias: nn.Parameter | None, transposed: bool = False, quantizable: bool = True
    ) -> None:
        """A `transposed` weight is [inputs, outputs], as GPT-2's. One that is not `quantizable` stays plain."""
        super().__init__()
        self.weight = weight
        self.bias = bias
        self.transposed = transposed
        self.quantizable = quantizable
        for name in ADAPTERS:
            self.register_parameter(name, None)
        self.lora_scale = 0.0
        self.format = WeightFormat()
        self.hooks = ParallelHooks()
        self.adds_bias = True  # where the ranks' partial results are summed, one alone adds it

    @staticmethod
    def sized(inputs: int, outputs: int, bias: bool, quantizable: bool = True) -> "Linear":
        """A new layer on the meta device."""
        weight = meta_parameter(outputs, inputs)
        return Linear(weight, meta_parameter(outputs) if bias else None, quantizable=quantizable)

    def is_plain_matmul(self) -> bool:
        """Whether it is only a matmul with its weight, which a fused kernel can take over."""
        return self.bias is None and self.lora_a is None and self.format.is_plain

    def fuses_adapter(self) -> bool:
        """Whether it has an adapter, whose term `kernels/lora` adds within the weight's matmul."""
        return self.lora_a is not None and self.format.fuses_adapters and not self.transposed

    def adapter(self) -> Adapter:
        assert self.lora_a is not None and self.lora_b is not None
        return Adapter(self.lora_a, self.lora_b * self.lora_scale)

    def local_bias(self) -> Tensor | None:
        """The bias that this rank adds."""
        if self.bias is None or self.adds_bias:
            return self.bias
        return self.bias * 0  # it stays in the graph, which must be the same on all ranks

    def forward(self, x: Tensor) -> Tensor:
        if self.is_plain_matmul() and can_overlap(self, self.hooks):
            return self.hooks.project_and_scatter(x, self.weight, self.anchor_if_large())
        if self.fuses_adapter():
            return self.hooks.scatter(frozen_linear(x, [self.weight], self.local_bias(), self.adapter()))
        y = self._matmul(x)
        if self.lora_a is not None and self.lora_b is not None:
            y = y + F.linear(F.linear(x, self.lora_a) * self.lora_scale, self.lora_b)
        return self.hooks.scatter(y)

    def is_large(self) -> bool:
        return self.weight.numel() >= FUSED_MIN_NUMEL

    def anchor_if_large(self) -> Tensor | None:
        return self.anchor if self.is_large() else None

    def _matmul(self, x: Tensor) -> Tensor:
        anchor = self.anchor_if_large()
        is_plain = self.format.is_plain and not self.transposed and x.dim() == 2
        if anchor is not None and is_plain and torch.compiler.is_compiling():
            weight = self.weight.detach()
            return with_main_grad(F.linear(x, weight, self.local_bias()), x, weight, anchor)
        weight = self.weight.T if self.transposed else self.weight
        return self.format.matmul(x, [weight], self.local_bias())


def meta_parameter(*shape: int) -> nn.Parameter:
    """A parameter without memory. The engine gives it that, and its values, once it is sharded."""
    return nn.Parameter(torch.empty(shape, device="meta"))


def adapter_names(weight: str) -> tuple[str, str]:
    """Of the A and B on a weight: `q.lora_a` for a layer's `q.weight`, and `up_lora_a` for routed experts' `up`."""
    stem = weight.removesuffix("weight") if weight.endswith(".weight") else f"{weight}_"
    a, b = ADAPTERS
    return stem + a, stem + b


def can_join(first: Linear) -> bool:
    """Whether this and the other projections of one input run as one matmul. Narrow ones would leave a GPU idle."""
    if first.lora_a is not None and not first.fuses_adapter():
        return False
    return torch.compiler.is_compiling() or not first.format.is_plain


def can_overlap(linear: Linear, hooks: ParallelHooks) -> bool:
    """Whether this layer's matmul runs beside the collective of tensor parallelism that goes with it."""
    is_plain = linear.format.is_plain and linear.lora_a is None
    return hooks.overlaps_matmuls and is_plain and torch.compiler.is_compiling()


def project_all(x: Tensor, *linears: Linear, gather: ParallelHooks | None = None) -> tuple[Tensor, ...]:
    """Each layer's output for one input, whose rows the hooks in `gather` gather first."""
    if can_join(linears[0]):
        return joined_output(x, *linears, gather=gather).split([linear.weight.shape[0] for linear in linears], dim=-1)
    if gather is not None:
        x = gather.gather(x)
    return tuple(linear(x) for linear in linears)


def joined_output(x: Tensor, *linears: Linear, gather: ParallelHooks | None = None) -> Tensor:
    """The same outputs side by side, from one matmul in the first layer's format."""
    weights = [linear.weight for linear in linears]
    biases: list[Tensor] = [linear.bias for linear in linears if linear.bias is not None]
    bias = torch.cat(biases) if biases else None
    if gather is not None and can_overlap(linears[0], gather):
        (outputs,) = gather.gather_and_project(x, [stacked(weights)], anchor=None)
        return outputs if bias is None else outputs + bias
    if gather is not None:
        x = gather.gather(x)
    if linears[0].fuses_adapter():
        return frozen_linear(x, weights, bias, joined_adapter([linear.adapter() for linear in linears]))
    return linears[0].format.matmul(x, weights, bias)


def adopt_linears(block: nn.Module) -> dict[str, Linear]:
    """Put a `Linear` in place of each of torch's and transformers' in `block`, under the same names. Returns all."""
    for name, module in list(block.named_modules()):
        if type(module) in (nn.Linear, Conv1D):
            block.set_submodule(name, Linear(module.weight, module.bias, transposed=type(module) is Conv1D))
    return {name: module for name, module in block.named_modules() if isinstance(module, Linear)}


def quantizable_linears(network: nn.Module) -> dict[str, Linear]:
    """By name, the layers whose weights may take another format."""
    modules = network.named_modules()
    return {name: module for name, module in modules if isinstance(module, Linear) and module.quantizable}

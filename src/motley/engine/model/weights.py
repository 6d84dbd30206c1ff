"""This rank's piece of a weight: its values, its gradient, and where it lies in the whole."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from motley.kernels import nf4
from motley.kernels.main_grad import MainGrad
from motley.models.blueprint import Box, Fill, Role, Shape, extent
from motley.models.quantization import QuantizedFill
from motley.parallel.fsdp_unit import ShardedParameter
from motley.parallel.groups import Group

QUANTIZED_AT_ONCE = 2**22  # values. It bounds what loading takes of the device's memory


@dataclass(eq=False)
class Weight:
    name: str  # no layout changes it
    role: Role
    shape: Shape  # of the whole
    box: Box  # where this piece lies in the whole
    parameter: Tensor
    in_model_files: bool  # so a checkpoint needs it only if it trains
    is_primary_replica: bool  # of the ranks that hold this piece, this one counts and saves it
    partial_over: Group  # the ranks whose gradients for it are still to be summed after the backward pass
    unrounded: Tensor | None = None  # on the host, for checkpoints: the values of a weight that never trains

    @property
    def trains(self) -> bool:
        return self.parameter.requires_grad

    def value(self) -> Tensor:
        """In fp32, if it trains."""
        return self.parameter.detach()

    def gradient(self) -> Tensor:
        """In fp32. A missing one is zero."""
        if self.parameter.grad is None:
            self.parameter.grad = torch.zeros_like(self.parameter)
        return self.parameter.grad

    def gradient_as_held(self) -> Tensor:
        """The same values, in bf16 if one backward pass gave them all."""
        return self.gradient()

    def forget_gradient(self) -> None:
        self.parameter.grad = None

    def rounded(self) -> Tensor | None:
        """The copy that the model computes with, if there is one."""
        return None

    def publish(self) -> None:
        """Let the model see a changed value."""

    def load(self, fill: Fill) -> None:
        if self.value().numel():
            self.value().copy_(fill(self.box))
            self.publish()


@dataclass(eq=False)
class MasterWeight(Weight):
    """The model computes with a bf16 copy, made once a step, of an fp32 master."""

    def __post_init__(self) -> None:
        self._master = torch.empty_like(self.parameter, dtype=torch.float32)
        self.main_grad = MainGrad(self.parameter)

    def value(self) -> Tensor:
        return self._master

    def gradient(self) -> Tensor:
        self.main_grad.total = self.gradient_as_held().float()
        return self.main_grad.total

    def gradient_as_held(self) -> Tensor:
        if self.main_grad.total is None:
            self.main_grad.total = torch.zeros_like(self._master)
        return self.main_grad.total

    def forget_gradient(self) -> None:
        self.main_grad.total = None

    def rounded(self) -> Tensor:
        return self.parameter.detach()

    def publish(self) -> None:
        self.parameter.detach().copy_(self._master)


@dataclass(eq=False)
class ShardedWeight(Weight):
    """Under FSDP the shard is the fp32 master, and gathering makes the copy that the model computes with."""

    sharded: ShardedParameter = field(kw_only=True)

    def value(self) -> Tensor:
        return self.sharded.shard

    def gradient(self) -> Tensor:
        if self.sharded.gradient is None:
            self.sharded.gradient = torch.zeros_like(self.sharded.shard)
        return self.sharded.gradient

    def forget_gradient(self) -> None:
        self.sharded.gradient = None


@dataclass(eq=False)
class QuantizedWeight(Weight):
    """A frozen weight in nf4. The device never holds more than a few of its rows in any other form."""

    packed: Tensor = field(kw_only=True)  # the rows in its box: the parameter, or under FSDP a shard of it

    def value(self) -> Tensor:
        """A copy on the host, for a checkpoint. Loading that gives the same bytes again."""
        return nf4.dequantize(self.packed.cpu(), torch.bfloat16)

    def load(self, fill: Fill) -> None:
        rows, columns = extent(self.box)
        if not rows:
            return
        values = fill.exact(self.box) if isinstance(fill, QuantizedFill) else fill(self.box)
        rows_at_once = max(QUANTIZED_AT_ONCE // columns, 1)
        for target, source in zip(self.packed.split(rows_at_once), values.split(rows_at_once), strict=True):
            target.copy_(nf4.quantize(source.to(target.device)))

"""The formats in which a linear layer's weight meets its input. A format owns the matmul."""

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.kernels import fp8
from motley.kernels.lora import frozen_linear


class WeightFormat:
    """The weight as it is, in the run's dtype. Each linear layer has an instance, which may keep what it derives."""

    name: ClassVar[str] = "plain"
    is_plain: ClassVar[bool] = True  # so a fused kernel may read the weight itself
    fuses_adapters: ClassVar[bool] = True  # `kernels/lora` can take over the matmul of a frozen weight
    is_packed: ClassVar[bool] = False  # the weight itself is held in it, so it cannot train
    multiple: ClassVar[int] = 1  # of every size of its matmuls, the count of rows included

    def matmul(self, x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        """`x @ W.T + bias`, where W is `weights` on top of each other."""
        return F.linear(x, stacked(weights), bias)

    @classmethod
    def prepare_step(cls, formats: Sequence["WeightFormat"], weights: Sequence[Sequence[Tensor]]) -> None:
        """Lets these instances derive, once for all packs of a step, what they need from their `weights`."""


class Fp8Format(WeightFormat):
    """All three matmuls take their operands in fp8. Weights that no step has prepared are rounded in each pass."""

    name = "fp8"
    is_plain = False
    fuses_adapters = False
    multiple = fp8.MULTIPLE

    def __init__(self) -> None:
        self.quantized: fp8.Fp8Tensor | None = None

    def matmul(self, x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        return fp8.fp8_linear(x, weights, bias, self.quantized)

    @classmethod
    @torch.no_grad()
    def prepare_step(cls, formats: Sequence[WeightFormat], weights: Sequence[Sequence[Tensor]]) -> None:
        instances = [instance for instance in formats if isinstance(instance, Fp8Format)]
        for instance in instances:
            instance.quantized = None  # so that two copies are never held
        quantized = fp8.quantize_weights([stacked(group) for group in weights])
        for instance, weight in zip(instances, quantized, strict=True):
            instance.quantized = weight


class Nf4Format(WeightFormat):
    """Frozen weights in 4 bits, as `kernels/nf4` packs them. Each matmul dequantizes its own."""

    name = "nf4"
    is_plain = False
    is_packed = True

    def matmul(self, x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        return frozen_linear(x, weights, bias)


def stacked(weights: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(weights)) if len(weights) > 1 else weights[0]

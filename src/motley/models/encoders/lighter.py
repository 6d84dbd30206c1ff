"""Two of an encoder's steps in forms that compile to less arithmetic. As they come, neither keeps up with memory."""

import math

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, NewGELUActivation


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        """The compiler's own variance divides once for each value."""
        if not torch.compiler.is_compiling():
            return super().forward(x)
        centred = x.float() - x.float().mean(dim=-1, keepdim=True)
        normed = centred * torch.rsqrt(centred.square().mean(dim=-1, keepdim=True) + self.eps)
        return (normed * self.weight + self.bias).to(x.dtype)


class TanhGelu(GELUTanh):
    def forward(self, x: Tensor) -> Tensor:
        """`(1 + tanh(y)) / 2` is the sigmoid of `2y`."""
        if not torch.compiler.is_compiling():
            return super().forward(x)
        wide = x.float()
        return (wide * torch.sigmoid(math.sqrt(8 / math.pi) * wide * (1 + 0.044715 * wide * wide))).to(x.dtype)


def lighten(layer: nn.Module) -> None:
    for name, module in list(layer.named_modules()):
        if type(module) is nn.LayerNorm and module.bias is not None and len(module.normalized_shape) == 1:
            module.__class__ = LayerNorm
        elif type(module) in (GELUTanh, NewGELUActivation):
            layer.set_submodule(name, TanhGelu())

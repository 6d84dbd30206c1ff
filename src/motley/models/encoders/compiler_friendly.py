"""LayerNorm and GELU for encoders, in forms that compile to less arithmetic.

Compiled in their usual forms, both run below memory bandwidth. Outside compiled code they are unchanged.
"""

import math

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, NewGELUActivation


class LayerNorm(nn.LayerNorm):
    """Takes the mean and the variance in two steps. The compiler's own variance divides once for each value."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return super().forward(x)
        centred = x.float() - x.float().mean(dim=-1, keepdim=True)
        normed = centred * torch.rsqrt(centred.square().mean(dim=-1, keepdim=True) + self.eps)
        return (normed * self.weight + self.bias).to(x.dtype)


class TanhGelu(GELUTanh):
    """Computes GELU's `(1 + tanh(y)) / 2` as the sigmoid of `2y`."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return super().forward(x)
        x_fp32 = x.float()
        two_y = math.sqrt(8 / math.pi) * x_fp32 * (1 + 0.044715 * x_fp32 * x_fp32)
        return (x_fp32 * torch.sigmoid(two_y)).to(x.dtype)


def replace_norms_and_activations(layer: nn.Module) -> None:
    for name, module in list(layer.named_modules()):
        if type(module) is nn.LayerNorm and module.bias is not None and len(module.normalized_shape) == 1:
            module.__class__ = LayerNorm
        elif type(module) in (GELUTanh, NewGELUActivation):
            layer.set_submodule(name, TanhGelu())

"""LayerNorm and GELU for encoders, in forms that compile to less arithmetic.

Compiled in their usual forms, both run below memory bandwidth. Outside compiled code they are unchanged.
"""

import math

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, NewGELUActivation

from motley.kernels.norm import layer_norm, norm_with_residual


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.eps)

    def with_residual(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """`hidden` for the residual, and its norm for the block. One kernel then adds the two gradients."""
        return norm_with_residual(hidden, self.weight, self.eps, self.bias)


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

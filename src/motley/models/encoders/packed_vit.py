"""Motley's own vision transformer layer, on packed `[patches, width]`. The towers of published VLMs are made of it."""

from dataclasses import dataclass

from torch import Tensor, nn
from transformers.activations import ACT2FN

from motley.kernels.attention import bidirectional_attention, rotary_bidirectional_attention
from motley.kernels.documents import Documents
from motley.kernels.mlp import gelu
from motley.kernels.triton_operator import bf16_on_cuda
from motley.models.blocks.attention import FUSED_HEAD_DIMS
from motley.models.blocks.common import RmsNorm
from motley.models.encoders.compiler_friendly import LayerNorm, TanhGelu, replace_norms_and_activations
from motley.models.encoders.protocol import TensorParallelPlan
from motley.models.linear import Linear, can_join, joined_output, project_all
from motley.models.rotary import Angles, rotate


@dataclass(frozen=True)
class VitShape:
    width: int
    heads: int
    inner: int
    activation: str
    eps: float
    rms_norm: bool = False  # in place of LayerNorm
    gated: bool = False

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    def norm(self) -> RmsNorm | LayerNorm:
        return RmsNorm(self.width, self.eps) if self.rms_norm else LayerNorm(self.width, self.eps, device="meta")

    def tensor_parallel_plan(self) -> TensorParallelPlan:
        return TensorParallelPlan(self.heads, column_parallel=r"\.(q|k|v|gate|up)$", row_parallel=r"\.(out|down)$")


class VitLayer(nn.Module):
    """Pre-norm attention within each document, and an MLP."""

    def __init__(self, shape: VitShape) -> None:
        super().__init__()
        width = shape.width
        self.head_dim = shape.head_dim
        self.norm1 = shape.norm()
        self.q = Linear.sized(width, width, bias=True)
        self.k = Linear.sized(width, width, bias=True)
        self.v = Linear.sized(width, width, bias=True)
        self.out = Linear.sized(width, width, bias=True)
        self.norm2 = shape.norm()
        self.gate = Linear.sized(width, shape.inner, bias=True) if shape.gated else None
        self.up = Linear.sized(width, shape.inner, bias=True)
        self.activation = ACT2FN[shape.activation]
        self.down = Linear.sized(shape.inner, width, bias=True)
        replace_norms_and_activations(self)

    def lora_target(self, path: str) -> str:
        return "mlp" if self.get_submodule(path) in (self.gate, self.up, self.down) else "attention"

    def forward(self, hidden: Tensor, documents: Documents, angles: Angles | None) -> Tensor:
        hidden, normed = self.norm1.with_residual(hidden)
        hidden = hidden + self.out(self._attend(normed, documents, angles).flatten(1))
        hidden, normed = self.norm2.with_residual(hidden)
        return hidden + self._feed_forward(normed)

    def _attend(self, x: Tensor, documents: Documents, angles: Angles | None) -> Tensor:
        """[patches, heads, head_dim]"""
        if angles is not None and self.head_dim in FUSED_HEAD_DIMS and can_join(self.q) and bf16_on_cuda(x):
            return rotary_bidirectional_attention(joined_output(x, self.q, self.k, self.v), *angles, documents)
        q, k, v = (rows.unflatten(1, (-1, self.head_dim)) for rows in project_all(x, self.q, self.k, self.v))
        if angles is not None:
            q = rotate(q, angles)
            k = rotate(k, angles)
        return bidirectional_attention(q, k, v, documents)

    def _feed_forward(self, x: Tensor) -> Tensor:
        up, down = self.up, self.down
        if self.gate is not None:
            return down(self.activation(self.gate(x)) * up(x))
        is_plain = all(linear.lora_a is None and linear.format.is_plain for linear in (up, down))
        if not (is_plain and isinstance(self.activation, TanhGelu) and gelu.fits(x, up.weight, down.weight)):
            return down(self.activation(up(x)))
        up_bias, down_bias = up.bias, down.local_bias()
        assert up_bias is not None and down_bias is not None
        return down.hooks.scatter(gelu.gelu_feed_forward(x, up.weight, up_bias, down.weight, down_bias))

"""Motley's own vision transformer layer, on packed `[patches, width]`. The towers of published VLMs are made of it."""

from dataclasses import dataclass

from torch import Tensor, nn
from transformers.activations import ACT2FN

from motley.kernels.attention import bidirectional_attention
from motley.kernels.documents import Documents
from motley.kernels.rotary import split_rotated
from motley.kernels.triton_operator import bf16_on_cuda
from motley.models.blocks.attention import FUSED_HEAD_DIMS
from motley.models.blocks.common import RmsNorm
from motley.models.encoders.compiler_friendly import replace_norms_and_activations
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

    def norm(self) -> nn.Module:
        return RmsNorm(self.width, self.eps) if self.rms_norm else nn.LayerNorm(self.width, self.eps, device="meta")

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
        q, k, v = self._qkv(self.norm1(hidden), angles)
        hidden = hidden + self.out(bidirectional_attention(q, k, v, documents).flatten(1))
        normed = self.norm2(hidden)
        if self.gate is None:
            return hidden + self.down(self.activation(self.up(normed)))
        return hidden + self.down(self.activation(self.gate(normed)) * self.up(normed))

    def _qkv(self, x: Tensor, angles: Angles | None) -> tuple[Tensor, ...]:
        """Each is [patches, heads, head_dim]."""
        if angles is not None and self.head_dim in FUSED_HEAD_DIMS and can_join(self.q) and bf16_on_cuda(x):
            heads = self.q.weight.shape[0] // self.head_dim  # on this tensor rank
            return tuple(split_rotated(joined_output(x, self.q, self.k, self.v), *angles, heads, heads))
        q, k, v = (rows.unflatten(1, (-1, self.head_dim)) for rows in project_all(x, self.q, self.k, self.v))
        if angles is None:
            return q, k, v
        return rotate(q, angles), rotate(k, angles), v

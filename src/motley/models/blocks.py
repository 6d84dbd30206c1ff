"""The decoder's residual blocks, on packed `[tokens, width]`."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from motley.kernels.attention import attention
from motley.kernels.documents import Documents
from motley.models.cache import Cache
from motley.models.linear import Linear, blank, side_by_side
from motley.models.rotary import Angles, rotate
from motley.models.seams import Seams


@dataclass(frozen=True)
class Context:
    """What every block of a pass may need beside its input."""

    documents: Documents
    positions: Tensor
    angles: Angles
    cache: Cache | None = None


class RmsNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = blank(width), eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)).to(x.dtype)


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    window: int | None = None


class Attention(nn.Module):
    def __init__(self, shape: AttentionShape, width: int, eps: float) -> None:
        super().__init__()
        self.shape, self.seams = shape, Seams()
        self.norm = RmsNorm(width, eps)
        self.q = Linear.sized(width, shape.heads * shape.head_dim, shape.qkv_bias)
        self.k = Linear.sized(width, shape.kv_heads * shape.head_dim, shape.qkv_bias)
        self.v = Linear.sized(width, shape.kv_heads * shape.head_dim, shape.qkv_bias)
        self.out = Linear.sized(shape.heads * shape.head_dim, width, shape.out_bias)
        self.q_norm, self.k_norm = (RmsNorm(shape.head_dim, eps) if shape.qk_norm else nn.Identity() for _ in "qk")
        self.head_dim, self.window = shape.head_dim, shape.window

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        projected = side_by_side(self.seams.gather(self.norm(hidden)), self.q, self.k, self.v)
        q, k, v = (x.unflatten(-1, (-1, self.head_dim)) for x in projected)
        q, k = rotate(self.q_norm(q), context.angles), rotate(self.k_norm(k), context.angles)
        if context.cache is None:
            attended = attention(*self.seams.to_heads(q, k, v.contiguous()), context.documents, self.window)
        else:
            attended = context.cache.attend(self, (q, k, v), context.positions, context.documents, self.window)
        return hidden + self.out(self.seams.to_sequence(attended).flatten(1))


@dataclass(frozen=True)
class MlpShape:
    inner: int
    activation: str
    bias: bool = False


class Mlp(nn.Module):
    def __init__(self, shape: MlpShape, width: int, eps: float) -> None:
        super().__init__()
        self.seams = Seams()
        self.norm = RmsNorm(width, eps)
        self.gate = Linear.sized(width, shape.inner, shape.bias)
        self.up = Linear.sized(width, shape.inner, shape.bias)
        self.down = Linear.sized(shape.inner, width, shape.bias)
        self.activation = ACT2FN[shape.activation]

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        x = self.seams.gather(self.norm(hidden))
        return hidden + self.down(self.activation(self.gate(x)) * self.up(x))


BlockShape = AttentionShape | MlpShape


class Layer(nn.Module):
    """The blocks that a checkpoint counts as one layer."""

    def __init__(self, shapes: tuple[BlockShape, ...], width: int, eps: float) -> None:
        super().__init__()
        for shape in shapes:
            if isinstance(shape, AttentionShape):
                self.attention = Attention(shape, width, eps)
            else:
                self.mlp = Mlp(shape, width, eps)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        for block in self.children():
            hidden = block(hidden, context)
        return hidden

"""Causal attention with grouped key/value heads."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from motley.kernels.attention import attention
from motley.kernels.rotary import split_rotated
from motley.kernels.triton_operator import bf16_on_cuda
from motley.models.blocks.common import Context, RmsNorm
from motley.models.linear import Linear, jointly, run_as_one, side_by_side
from motley.models.parallel_hooks import ParallelHooks
from motley.models.rotary import Angles, rotate


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    window: int | None = None

    def work(self, width: int) -> int:
        """Multiply-adds for a token in matmuls with weights."""
        return 2 * width * (self.heads + self.kv_heads) * self.head_dim


class Attention(nn.Module):
    def __init__(self, shape: AttentionShape, width: int, eps: float) -> None:
        super().__init__()
        self.shape, self.hooks = shape, ParallelHooks()
        self.norm = RmsNorm(width, eps)
        self.q = Linear.sized(width, shape.heads * shape.head_dim, shape.qkv_bias)
        self.k = Linear.sized(width, shape.kv_heads * shape.head_dim, shape.qkv_bias)
        self.v = Linear.sized(width, shape.kv_heads * shape.head_dim, shape.qkv_bias)
        self.out = Linear.sized(shape.heads * shape.head_dim, width, shape.out_bias)
        self.q_norm, self.k_norm = (RmsNorm(shape.head_dim, eps) if shape.qk_norm else nn.Identity() for _ in "qk")
        self.head_dim, self.window = shape.head_dim, shape.window

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        hidden, normed = self.norm.with_residual(hidden)
        q, k, v = self._projected(self.hooks.gather(normed), context.angles)
        if context.cache is None:
            q, k, v = (x.contiguous() for x in self.hooks.to_heads((q,), (k, v)))
            attended = attention(q, k, v, context.documents, self.window)
        else:
            attended = context.cache.attend(self, (q, k, v), context.positions, context.documents, self.window)
        return hidden + self.out(self.hooks.to_sequence(attended).flatten(1))

    def _projected(self, x: Tensor, angles: Angles | None) -> Sequence[Tensor]:
        linears = self.q, self.k, self.v
        if angles is not None and self.head_dim in (64, 128) and run_as_one(self.q) and bf16_on_cuda(x):
            heads, kv_heads = (linear.weight.shape[0] // self.head_dim for linear in linears[:2])
            gains = [norm.weight for norm in (self.q_norm, self.k_norm) if isinstance(norm, RmsNorm)]
            stacked = torch.stack([*gains]) if gains else None
            return split_rotated(jointly(x, *linears), *angles, heads, kv_heads, stacked, self.norm.eps)
        q, k, v = (own.unflatten(-1, (-1, self.head_dim)) for own in side_by_side(x, *linears))
        q, k = self.q_norm(q), self.k_norm(k)
        return (q, k, v) if angles is None else (rotate(q, angles), rotate(k, angles), v)

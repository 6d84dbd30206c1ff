"""Causal attention with grouped key/value heads."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from motley.kernels.attention import attention
from motley.kernels.rotary import split_rotated
from motley.kernels.triton_operator import bf16_on_cuda
from motley.models.blocks.common import Context, RmsNorm
from motley.models.blocks.shape import AttentionSpan, BlockShape, Footprint
from motley.models.blocks.splits import HeadSplit
from motley.models.linear import Linear, can_join, joined_output, project_all
from motley.models.parallel_hooks import ParallelHooks
from motley.models.rotary import Angles, rotate

FUSED_HEAD_DIMS = (64, 128)  # for which one kernel splits, normalises and rotates the heads


@dataclass(frozen=True)
class AttentionShape(BlockShape):
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    window: int | None = None
    gated: bool = False  # `q` also gives each head a gate, whose sigmoid multiplies that head's result

    name = "attention"
    efficiency = 0.8
    generates = True

    def build(self, width: int, eps: float) -> "Attention":
        return Attention(self, width, eps)

    def work(self, width: int) -> int:
        gates = self.heads if self.gated else 0
        return width * (2 * self.heads + 2 * self.kv_heads + gates) * self.head_dim

    def split(self) -> HeadSplit:
        return HeadSplit(
            kind="attention",
            heads=self.heads,
            head_dim=self.head_dim,
            groups=self.kv_heads,
            by_head=("q",),
            by_group=("k", "v"),
            row_parallel="out",
            inputs_by_head=self.head_dim,
            inputs_by_group=2 * self.head_dim,
        )

    def attention(self) -> AttentionSpan:
        return AttentionSpan(self.heads * self.head_dim, self.window)

    def last_matmul_inputs(self) -> int:
        return self.heads * self.head_dim

    def footprint(self, width: int, trains: bool) -> Footprint:
        q = self.heads * self.head_dim
        qkv = q + 2 * self.kv_heads * self.head_dim
        before_norm = qkv if self.qk_norm else 0
        gates = q if self.gated else 0
        return Footprint(
            forward=2 * qkv + 3 * gates,
            backward=3 * qkv + 5 * gates,
            saved=before_norm + qkv + q + 2 * gates,
            transient=qkv + 4 * q + gates,
        )


class Attention(nn.Module):
    joined_linears = ("q", "k", "v")  # they run as one matmul, so a weight format may hold them as one

    def __init__(self, shape: AttentionShape, width: int, eps: float) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.window = shape.window
        self.gated = shape.gated
        self.hooks = ParallelHooks()
        self.norm = RmsNorm(width, eps)
        self.q = Linear.sized(width, (2 if shape.gated else 1) * shape.heads * shape.head_dim, shape.qkv_bias)
        self.k = Linear.sized(width, shape.kv_heads * shape.head_dim, shape.qkv_bias)
        self.v = Linear.sized(width, shape.kv_heads * shape.head_dim, shape.qkv_bias)
        self.out = Linear.sized(shape.heads * shape.head_dim, width, shape.out_bias)
        self.q_norm = RmsNorm(shape.head_dim, eps) if shape.qk_norm else nn.Identity()
        self.k_norm = RmsNorm(shape.head_dim, eps) if shape.qk_norm else nn.Identity()

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        hidden, normed = self.norm.with_residual(hidden)
        q, k, v, gate = self._qkv(normed, context.angles)
        if context.cache is None:
            q, k, v = self.hooks.to_heads((q,), (k, v))
            attended = attention(q.contiguous(), k.contiguous(), v.contiguous(), context.documents, self.window)
        else:
            attended = context.cache.attend(self, (q, k, v), context.positions, context.documents, self.window)
        attended = self.hooks.to_sequence(attended)
        if gate is not None:
            attended = attended * gate.sigmoid()
        return hidden + self.out(attended.flatten(1))

    def _qkv(self, x: Tensor, angles: Angles | None) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Of the gathered rows: queries and keys, normalised and rotated, values, and gates. Each is by head."""
        if angles is not None and self._fits_fused_kernel(x, angles):
            q, k, v = self._fused_qkv(x, angles)
            return q, k, v, None
        projected = project_all(x, self.q, self.k, self.v, gather=self.hooks)
        q, k, v = (rows.unflatten(-1, (-1, self.head_dim)) for rows in projected)
        gate = None
        if self.gated:
            q, gate = q.unflatten(1, (-1, 2)).unbind(2)
        q = self.q_norm(q)
        k = self.k_norm(k)
        if angles is None:
            return q, k, v, gate
        return rotate(q, angles), rotate(k, angles), v, gate

    def _fits_fused_kernel(self, x: Tensor, angles: Angles) -> bool:
        rotates_whole_heads = 2 * angles[0].shape[-1] == self.head_dim
        is_plain = rotates_whole_heads and not self.gated and not self.norm.zero_centred
        return is_plain and self.head_dim in FUSED_HEAD_DIMS and can_join(self.q) and bf16_on_cuda(x)

    def _fused_qkv(self, x: Tensor, angles: Angles) -> tuple[Tensor, ...]:
        heads = self.q.weight.shape[0] // self.head_dim  # on this tensor rank
        kv_heads = self.k.weight.shape[0] // self.head_dim
        gains = None
        if isinstance(self.q_norm, RmsNorm) and isinstance(self.k_norm, RmsNorm):
            gains = torch.stack([self.q_norm.weight, self.k_norm.weight])
        qkv = joined_output(x, self.q, self.k, self.v, gather=self.hooks)
        return tuple(split_rotated(qkv, *angles, heads, kv_heads, gains, self.norm.eps))

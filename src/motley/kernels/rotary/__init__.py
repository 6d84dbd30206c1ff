"""Queries, keys and values out of their joint projection, the first two rotated: one pass each way on a GPU."""

from typing import Any

import torch
from torch import Tensor

from motley.kernels.triton_operator import plain_operator


def split_rotated(
    joined: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int, gains: Tensor | None = None, eps: float = 0.0
) -> list[Tensor]:
    """From [tokens, all heads × channels] to three of [tokens, heads, channels]. Angles are as in `rotate`.

    With `gains`, [2, channels], each head of the queries and keys first passes an RMS norm.
    """
    return list(_Split.apply(joined.contiguous(), cos.contiguous(), sin.contiguous(), heads, kv_heads, gains, eps))


def _parts(joined: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int, *_: object) -> list[Tensor]:
    return [joined.new_empty((joined.shape[0], count, 2 * cos.shape[-1])) for count in (heads, kv_heads, kv_heads)]


@plain_operator(_parts)
def _split_rotated(
    joined: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int, gains: Tensor | None, eps: float
) -> list[Tensor]:
    from motley.kernels.rotary import rotary_triton  # Triton comes only with torch's GPU builds

    rotary_triton.split(joined, parts := _parts(joined, cos, sin, heads, kv_heads), cos, sin, gains, eps)
    return parts


def _gradients(parts: list[Tensor], cos: Tensor, sin: Tensor, normed: list[Tensor], eps: float) -> list[Tensor]:
    d_joined = parts[0].new_empty((parts[0].shape[0], sum(part.shape[1] * part.shape[2] for part in parts)))
    return [d_joined, *(torch.empty_like(gains) for gains in normed[1:])]


@plain_operator(_gradients)
def _join_rotated(parts: list[Tensor], cos: Tensor, sin: Tensor, normed: list[Tensor], eps: float) -> list[Tensor]:
    """`normed` holds the projection and the gains, or nothing."""
    from motley.kernels.rotary import rotary_triton

    gradients = _gradients(parts, cos, sin, normed, eps)
    rotary_triton.join(gradients, [part.contiguous() for part in parts], cos, sin, normed, eps)
    return gradients


@torch.compiler.allow_in_graph
class _Split(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, joined: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int, gains: Tensor | None, eps: float
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin, *(() if gains is None else (joined, gains)))
        ctx.eps = eps
        return tuple(_split_rotated(joined, cos, sin, heads, kv_heads, gains, eps))

    @staticmethod
    def backward(ctx: Any, *parts: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, *normed = ctx.saved_tensors
        d_joined, *d_gains = _join_rotated(list(parts), cos, sin, normed, ctx.eps)
        return d_joined, None, None, None, None, d_gains[0] if d_gains else None, None

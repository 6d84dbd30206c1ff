"""Queries, keys and values out of their joint projection, the first two rotated: one pass each way on a GPU."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("motley::split_rotated", mutates_args=())
def split_rotated(joined: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int) -> list[Tensor]:
    """From [tokens, all heads × channels] to three of [tokens, heads, channels]. Angles are as in `rotate`."""
    from motley.kernels import rotary_triton  # Triton comes only with torch's GPU builds

    parts = _parts(joined, cos, sin, heads, kv_heads)
    rotary_triton.move(joined.contiguous(), parts, cos.contiguous(), sin.contiguous(), back=False)
    return parts


@split_rotated.register_fake
def _parts(joined: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int) -> list[Tensor]:
    return [joined.new_empty((joined.shape[0], count, 2 * cos.shape[-1])) for count in (heads, kv_heads, kv_heads)]


@torch.library.custom_op("motley::join_rotated", mutates_args=())
def _join(parts: list[Tensor], cos: Tensor, sin: Tensor) -> Tensor:
    from motley.kernels import rotary_triton

    joined = _joined(parts, cos, sin)
    rotary_triton.move(joined, [part.contiguous() for part in parts], cos.contiguous(), sin.contiguous(), back=True)
    return joined


@_join.register_fake
def _joined(parts: list[Tensor], cos: Tensor, sin: Tensor) -> Tensor:
    return parts[0].new_empty((parts[0].shape[0], sum(part.shape[1] * part.shape[2] for part in parts)))


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    return _join(gradients, *ctx.saved_tensors), None, None, None, None


split_rotated.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:3])
)

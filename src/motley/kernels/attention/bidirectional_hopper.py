"""The encoders' attention on Hopper, as operators."""

from typing import Any

import torch
from torch import Tensor

from motley.kernels.rotary import split_rotated
from motley.kernels.triton_operator import nondifferentiable_operator

HEAD_DIMS = (64, 72, 80)  # that the Triton kernel takes
ROTARY_HEAD_DIM = 64  # for which its backward pass also undoes a rotary embedding
TMA_ALIGNMENT = 16  # in bytes


@torch.library.custom_op("motley::bidirectional_attention", mutates_args=())
def attention(q: Tensor, k: Tensor, v: Tensor, tiles: Tensor, wide_tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the result, and what the backward pass needs of the softmax, as [heads, tokens]."""
    from motley.kernels.attention import bidirectional_triton

    q, k, v = map(_with_contiguous_tokens, (q, k, v))
    return bidirectional_triton.forward(q, k, v, wide_tiles)


@attention.register_fake
def _fake_results(q: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


def _fake_gradients(d_out: Tensor, *_: Tensor | None) -> Tensor:
    tokens, heads, head_dim = d_out.shape
    return d_out.new_empty((tokens, 3, heads, head_dim))


@nondifferentiable_operator(_fake_gradients)
def _bidirectional_attention_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, tiles: Tensor, wide_tiles: Tensor,
    cos: Tensor | None, sin: Tensor | None,
) -> Tensor:  # fmt: skip
    from motley.kernels.attention import bidirectional_triton

    q, k, v = map(_with_contiguous_tokens, (q, k, v))
    return bidirectional_triton.backward(d_out.contiguous(), q, k, v, out, lse, tiles, wide_tiles, cos, sin)


def _save_for_backward(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, *tiles = inputs
    ctx.save_for_backward(q, k, v, *output, *tiles)


def _backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
    dq, dk, dv = _bidirectional_attention_backward(d_out, *ctx.saved_tensors, None, None).unbind(1)
    return dq, dk, dv, None, None


attention.register_autograd(_backward, setup_context=_save_for_backward)


def rotary_attention(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, tiles: Tensor, wide_tiles: Tensor) -> Tensor:
    """`split_rotated` and then `attention`. Attention's backward kernels write the gradient of `qkv` themselves."""
    return _RotaryAttention.apply(qkv, cos.contiguous(), sin.contiguous(), heads, tiles, wide_tiles)


@torch.compiler.allow_in_graph
class _RotaryAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, tiles: Tensor, wide_tiles: Tensor
    ) -> Tensor:
        q, k, v = split_rotated(qkv, cos, sin, heads, heads)
        out, lse = attention(q, k, v, tiles, wide_tiles)
        ctx.save_for_backward(q, k, v, out, lse, tiles, wide_tiles, cos, sin)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_qkv = _bidirectional_attention_backward(d_out, *ctx.saved_tensors)
        return d_qkv.flatten(1), None, None, None, None, None


def _with_contiguous_tokens(x: Tensor) -> Tensor:
    """The kernels take gaps between tokens, so the thirds of a joint projection need no copy."""
    is_aligned = x.data_ptr() % TMA_ALIGNMENT == 0 and x.stride(0) * x.itemsize % TMA_ALIGNMENT == 0
    return x if is_aligned and x[0].is_contiguous() else x.clone(memory_format=torch.contiguous_format)

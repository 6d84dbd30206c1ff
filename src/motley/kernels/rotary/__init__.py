"""Splits a fused QKV projection on a GPU, and applies the QK norm and rotary embedding: one kernel in each pass.

Elsewhere the attention block takes these steps one by one, with `models.rotary.rotate`.
"""

from typing import Any

import torch
from torch import Tensor

from motley.kernels.triton_operator import nondifferentiable_operator


def split_rotated(
    qkv: Tensor,  # [tokens, (heads + 2 × kv_heads) × head_dim]
    cos: Tensor,  # [tokens, 1, 1, head_dim / 2]
    sin: Tensor,  # [tokens, 1, 2, head_dim / 2]: the negated sines, then the sines
    heads: int,
    kv_heads: int,
    norm_weights: Tensor | None = None,  # [2, head_dim]: for the queries, then for the keys
    eps: float = 0.0,
) -> list[Tensor]:
    """Returns q, k and v as [tokens, heads, head_dim], with q and k rotated.

    With `norm_weights`, each head of q and k first passes an RMS norm.
    """
    qkv, cos, sin = qkv.contiguous(), cos.contiguous(), sin.contiguous()
    return list(_SplitRotated.apply(qkv, cos, sin, heads, kv_heads, norm_weights, eps))


@torch.compiler.allow_in_graph
class _SplitRotated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        heads: int,
        kv_heads: int,
        norm_weights: Tensor | None,
        eps: float,
    ) -> tuple[Tensor, ...]:
        norm_inputs = () if norm_weights is None else (qkv, norm_weights)
        ctx.save_for_backward(cos, sin, *norm_inputs)
        ctx.eps = eps
        return tuple(_split_rotated(qkv, cos, sin, heads, kv_heads, norm_weights, eps))

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, *norm_inputs = ctx.saved_tensors
        gradients = _split_rotated_backward(list(d_outputs), cos, sin, norm_inputs, ctx.eps)
        d_qkv = gradients[0]
        d_norm_weights = gradients[1] if norm_inputs else None
        return d_qkv, None, None, None, None, d_norm_weights, None


def _empty_outputs(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int, *_: object) -> list[Tensor]:
    head_dim = 2 * cos.shape[-1]
    return [qkv.new_empty((qkv.shape[0], count, head_dim)) for count in (heads, kv_heads, kv_heads)]


@nondifferentiable_operator(_empty_outputs)
def _split_rotated(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int, norm_weights: Tensor | None, eps: float
) -> list[Tensor]:
    from motley.kernels.rotary import rotary_triton

    q, k, v = _empty_outputs(qkv, cos, sin, heads, kv_heads)
    rotary_triton.forward(qkv, q, k, v, cos, sin, norm_weights, eps)
    return [q, k, v]


def _empty_gradients(
    d_outputs: list[Tensor], cos: Tensor, sin: Tensor, norm_inputs: list[Tensor], eps: float
) -> list[Tensor]:
    dq = d_outputs[0]
    qkv_width = sum(gradient.shape[1] * gradient.shape[2] for gradient in d_outputs)
    d_qkv = dq.new_empty((dq.shape[0], qkv_width))
    if not norm_inputs:
        return [d_qkv]
    _, norm_weights = norm_inputs
    return [d_qkv, torch.empty_like(norm_weights)]


@nondifferentiable_operator(_empty_gradients)
def _split_rotated_backward(
    d_outputs: list[Tensor], cos: Tensor, sin: Tensor, norm_inputs: list[Tensor], eps: float
) -> list[Tensor]:
    """`norm_inputs` holds `qkv` and `norm_weights`, or nothing. Returns the gradients of both, or of `qkv` alone."""
    from motley.kernels.rotary import rotary_triton

    gradients = _empty_gradients(d_outputs, cos, sin, norm_inputs, eps)
    dq, dk, dv = (gradient.contiguous() for gradient in d_outputs)
    if norm_inputs:
        d_qkv, d_norm_weights = gradients
        qkv, norm_weights = norm_inputs
        rotary_triton.backward_with_norm(d_qkv, d_norm_weights, dq, dk, dv, cos, sin, qkv, norm_weights, eps)
    else:
        (d_qkv,) = gradients
        rotary_triton.backward(d_qkv, dq, dk, dv, cos, sin)
    return gradients

# mypy: disable-error-code="no-untyped-def"
"""Both ways between a joint projection and its parts. A program takes one token; a head's channels are a power of 2."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _load(row, HEADS: tl.constexpr, HALF: tl.constexpr):
    """Each head's two halves."""
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    row += head * (2 * HALF) + tl.arange(0, HALF)[None, :]
    return tl.load(row, head < HEADS, 0.0).to(tl.float32), tl.load(row + HALF, head < HEADS, 0.0).to(tl.float32)


@triton.jit
def _store(row, halves, HEADS: tl.constexpr, HALF: tl.constexpr):
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    row += head * (2 * HALF) + tl.arange(0, HALF)[None, :]
    tl.store(row, halves[0].to(row.dtype.element_ty), head < HEADS)
    tl.store(row + HALF, halves[1].to(row.dtype.element_ty), head < HEADS)


@triton.jit
def _mean(first, second):
    return tl.sum(first + second, 1, keep_dims=True) / (2 * first.shape[1])


@triton.jit
def _split(joined, q, k, v, gains, eps, cosines, sines, H: tl.constexpr, KV: tl.constexpr, HALF: tl.constexpr):
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, HALF)[None, :]
    cos, sin = tl.load(cosines + token * HALF + channel), tl.load(sines + (2 * token + 1) * HALF + channel)
    joined += token * (H + 2 * KV) * 2 * HALF
    for part in tl.static_range(2):
        first, second = _load(joined + part * H * 2 * HALF, KV if part else H, HALF)
        if gains is not None:
            inverse = tl.rsqrt(_mean(first * first, second * second) + eps)
            gain = _load(gains + part * 2 * HALF, 1, HALF)
            first, second = first * inverse * gain[0], second * inverse * gain[1]
        turned = first * cos - second * sin, second * cos + first * sin
        _store(k + token * KV * 2 * HALF if part else q + token * H * 2 * HALF, turned, KV if part else H, HALF)
    _store(v + token * KV * 2 * HALF, _load(joined + (H + KV) * 2 * HALF, KV, HALF), KV, HALF)


@triton.jit
def _join(
    d_joined, dq, dk, dv, joined, d_gains, gains, eps, cosines, sines,
    H: tl.constexpr, KV: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, HALF)[None, :]
    cos, sin = tl.load(cosines + token * HALF + channel), tl.load(sines + (2 * token + 1) * HALF + channel)
    row = token * (H + 2 * KV) * 2 * HALF
    for part in tl.static_range(2):
        outer = _load(dk + token * KV * 2 * HALF if part else dq + token * H * 2 * HALF, KV if part else H, HALF)
        first, second = outer[0] * cos + outer[1] * sin, outer[1] * cos - outer[0] * sin
        if gains is not None:
            one, other = _load(joined + row + part * H * 2 * HALF, KV if part else H, HALF)
            inverse = tl.rsqrt(_mean(one * one, other * other) + eps)
            one, other, gain = one * inverse, other * inverse, _load(gains + part * 2 * HALF, 1, HALF)
            d_gain = tl.sum(first * one, 0, keep_dims=True), tl.sum(second * other, 0, keep_dims=True)
            _store(d_gains + (2 * token + part) * 2 * HALF, d_gain, 1, HALF)
            first, second = first * gain[0], second * gain[1]
            along = _mean(first * one, second * other)
            first, second = (first - one * along) * inverse, (second - other * along) * inverse
        _store(d_joined + row + part * H * 2 * HALF, (first, second), KV if part else H, HALF)
    _store(d_joined + row + (H + KV) * 2 * HALF, _load(dv + token * KV * 2 * HALF, KV, HALF), KV, HALF)


def _launch(kernel: triton.JITFunction, parts: list[Tensor], *arguments: object) -> None:
    (tokens, heads, channels), kv_heads = parts[0].shape, parts[1].shape[1]
    kernel[(tokens,)](
        *arguments, heads, kv_heads, channels // 2, num_warps=min(max(triton.next_power_of_2(heads) // 4, 2), 8)
    )


def split(joined: Tensor, parts: list[Tensor], cos: Tensor, sin: Tensor, gains: Tensor | None, eps: float) -> None:
    _launch(_split, parts, joined, *parts, gains, eps, cos, sin)


def join(
    gradients: list[Tensor], parts: list[Tensor], cos: Tensor, sin: Tensor, normed: list[Tensor], eps: float
) -> None:
    """Fills in the `gradients` of the projection and, if they are in `normed`, of the gains."""
    joined, gains = normed or (None, None)
    by_token = None if gains is None else gains.new_empty((len(parts[0]), *gains.shape), dtype=torch.float32)
    _launch(_join, parts, gradients[0], *parts, joined, by_token, gains, eps, cos, sin)
    if by_token is not None:
        gradients[1].copy_(by_token.sum(dim=0))


def move(joined: Tensor, parts: list[Tensor], cos: Tensor, sin: Tensor, back: bool) -> None:
    """Either way, without a norm."""
    if back:
        join([joined], parts, cos, sin, [], 0.0)
    else:
        split(joined, parts, cos, sin, None, 0.0)

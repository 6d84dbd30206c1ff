# mypy: disable-error-code="no-untyped-def"
"""Both ways between a joint projection and its parts. A head's channels are a power of 2."""

import torch
import triton
import triton.language as tl
from torch import Tensor

WARP = 256  # channels that one warp loads at once


@triton.jit
def _read(cells, inside):
    """The two halves of a head in each row."""
    return tl.load(cells, inside, 0.0).to(tl.float32), tl.load(cells + cells.shape[1], inside, 0.0).to(tl.float32)


@triton.jit
def _write(cells, halves, inside):
    tl.store(cells, halves[0].to(cells.dtype.element_ty), inside)
    tl.store(cells + cells.shape[1], halves[1].to(cells.dtype.element_ty), inside)


@triton.jit
def _load(row, HEADS: tl.constexpr, HALF: tl.constexpr):
    """A token's heads."""
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    return _read(row + (head * (2 * HALF) + tl.arange(0, HALF)[None, :]), head < HEADS)


@triton.jit
def _store(row, halves, HEADS: tl.constexpr, HALF: tl.constexpr):
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    _write(row + (head * (2 * HALF) + tl.arange(0, HALF)[None, :]), halves, head < HEADS)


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
def _join(d_joined, dq, dk, dv, cosines, sines, H: tl.constexpr, KV: tl.constexpr, HALF: tl.constexpr):
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, HALF)[None, :]
    cos, sin = tl.load(cosines + token * HALF + channel), tl.load(sines + (2 * token + 1) * HALF + channel)
    d_joined += token * (H + 2 * KV) * 2 * HALF
    for part in tl.static_range(2):
        outer = _load(dk + token * KV * 2 * HALF if part else dq + token * H * 2 * HALF, KV if part else H, HALF)
        turned = outer[0] * cos + outer[1] * sin, outer[1] * cos - outer[0] * sin
        _store(d_joined + part * H * 2 * HALF, turned, KV if part else H, HALF)
    _store(d_joined + (H + KV) * 2 * HALF, _load(dv + token * KV * 2 * HALF, KV, HALF), KV, HALF)


@triton.jit(do_not_specialize=["tokens"])
def _join_normed(
    d_joined, dq, dk, dv, joined, d_gains, gains, eps, cosines, sines, tokens,
    H: tl.constexpr, KV: tl.constexpr, HALF: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """One warp takes a few tokens, head by head, so that the gains' gradients are summed in its registers."""
    token, channel = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, HALF)[None, :]
    inside, row = token < tokens, token * (H + 2 * KV) * 2 * HALF + channel
    cos = tl.load(cosines + token * HALF + channel, inside, 0.0)
    sin = tl.load(sines + (2 * token + 1) * HALF + channel, inside, 0.0)
    for part in tl.static_range(2):
        source = (dk + token * KV * 2 * HALF if part else dq + token * H * 2 * HALF) + channel
        gain = _read(gains + part * 2 * HALF + channel, True)
        d_first, d_second = tl.zeros((TOKENS, HALF), tl.float32), tl.zeros((TOKENS, HALF), tl.float32)
        for head in tl.range(KV if part else H):
            outer, at = _read(source + head * 2 * HALF, inside), row + (part * H + head) * 2 * HALF
            first, second = outer[0] * cos + outer[1] * sin, outer[1] * cos - outer[0] * sin
            one, other = _read(joined + at, inside)
            inverse = tl.where(inside, tl.rsqrt(_mean(one * one, other * other) + eps), 0.0)
            one, other = one * inverse, other * inverse
            d_first, d_second = d_first + first * one, d_second + second * other
            first, second = first * gain[0], second * gain[1]
            along = _mean(first * one, second * other)
            _write(d_joined + at, ((first - one * along) * inverse, (second - other * along) * inverse), inside)
        d_gain = tl.sum(d_first, 0, keep_dims=True), tl.sum(d_second, 0, keep_dims=True)
        _write(d_gains + (2 * tl.program_id(0) + part) * 2 * HALF + channel, d_gain, True)
    for head in tl.range(KV):
        values = _read(dv + (token * KV + head) * 2 * HALF + channel, inside)
        _write(d_joined + row + (H + KV + head) * 2 * HALF, values, inside)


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
    if not normed:
        return _launch(_join, parts, gradients[0], *parts, cos, sin)
    (joined, gains), (tokens, heads, channels) = normed, parts[0].shape
    each = max(2 * WARP // channels, 1)
    sums = gains.new_empty((triton.cdiv(tokens, each), *gains.shape), dtype=torch.float32)
    sizes = tokens, heads, parts[1].shape[1], channels // 2, each
    _join_normed[(len(sums),)](gradients[0], *parts, joined, sums, gains, eps, cos, sin, *sizes, num_warps=1)
    gradients[1].copy_(sums.sum(dim=0))

# mypy: disable-error-code="no-untyped-def"
"""Both ways between a joint projection and its parts. A program takes one token."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _move_part(
    joined, part, cos, sin, HEADS: tl.constexpr, HALF: tl.constexpr, ROTATE: tl.constexpr, BACK: tl.constexpr
):
    head, channel = tl.arange(0, triton.next_power_of_2(HEADS))[:, None], tl.arange(0, HALF)[None, :]
    cells, inside = head * (2 * HALF) + channel, head < HEADS
    source, target = part if BACK else joined, joined if BACK else part
    first, second = tl.load(source + cells, inside), tl.load(source + HALF + cells, inside)
    if ROTATE:
        first, second = (first * cos - second * sin).to(first.dtype), (second * cos + first * sin).to(first.dtype)
    tl.store(target + cells, first, inside)
    tl.store(target + HALF + cells, second, inside)


@triton.jit
def _move(joined, q, k, v, cosines, sines, H: tl.constexpr, KV: tl.constexpr, HALF: tl.constexpr, BACK: tl.constexpr):
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, HALF)[None, :]
    cos = tl.load(cosines + token * HALF + channel)
    sin = tl.load(sines + (2 * token + (0 if BACK else 1)) * HALF + channel)  # the first half's are negated
    joined += token * (H + 2 * KV) * 2 * HALF
    _move_part(joined, q + token * H * 2 * HALF, cos, sin, H, HALF, True, BACK)
    _move_part(joined + H * 2 * HALF, k + token * KV * 2 * HALF, cos, sin, KV, HALF, True, BACK)
    _move_part(joined + (H + KV) * 2 * HALF, v + token * KV * 2 * HALF, cos, sin, KV, HALF, False, BACK)


def move(joined: Tensor, parts: list[Tensor], cos: Tensor, sin: Tensor, back: bool) -> None:
    """The channels of a head are a power of two."""
    (tokens, heads, channels), kv_heads = parts[0].shape, parts[1].shape[1]
    _move[(tokens,)](joined, *parts, cos, sin, heads, kv_heads, channels // 2, back, num_warps=2 if heads <= 16 else 4)

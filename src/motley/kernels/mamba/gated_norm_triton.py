# mypy: disable-error-code="no-untyped-def"
"""The gated norm's two passes. A program holds whole groups, of one row or of a few."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 2048  # elements that a program holds at once, unless a group is wider
PER_WARP = 512
RUN = 64  # rows whose gradients of the weight one program adds up
STAGES = 3


@triton.jit
def _load(rows, token, channel, mask, ROW: tl.constexpr):
    return tl.load(rows + token * ROW + channel, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _place(CHANNELS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Which of the runs of rows this program has, its channels, and which of those exist."""
    groups: tl.constexpr = CHANNELS // WIDTH
    column = tl.arange(0, BLOCK)[None, :]
    return (tl.program_id(0) // groups).to(tl.int64), tl.program_id(0) % groups * WIDTH + column, column < WIDTH


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    x, gate, weight, y, eps, tokens, X_ROW: tl.constexpr, GATE_ROW: tl.constexpr,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    run, channel, exists = _place(CHANNELS, WIDTH, BLOCK)
    token = run * ROWS + tl.arange(0, ROWS)[:, None]
    mask = exists & (token < tokens)
    z = _load(gate, token, channel, mask, GATE_ROW)
    gated = _load(x, token, channel, mask, X_ROW) * z * tl.sigmoid(z)
    normed = gated * tl.rsqrt(tl.sum(gated * gated, 1, keep_dims=True) / WIDTH + eps)
    out = normed * tl.load(weight + channel, mask=exists, other=0.0).to(tl.float32)
    tl.store(y + token * CHANNELS + channel, out.to(y.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    dy, x, gate, weight, dx, d_gate, by_run, eps, tokens,
    DY_ROW: tl.constexpr, X_ROW: tl.constexpr, GATE_ROW: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    RUN: tl.constexpr, STAGES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    run, channel, exists = _place(CHANNELS, WIDTH, BLOCK)
    scale = tl.load(weight + channel, mask=exists, other=0.0).to(tl.float32)
    d_scale = tl.zeros((ROWS, BLOCK), tl.float32)
    for row in tl.range(0, RUN, ROWS, num_stages=STAGES):
        token = run * RUN + row + tl.arange(0, ROWS)[:, None]
        mask = exists & (token < tokens)
        value, z = _load(x, token, channel, mask, X_ROW), _load(gate, token, channel, mask, GATE_ROW)
        d_out, opening = _load(dy, token, channel, mask, DY_ROW), tl.sigmoid(z)
        gated = value * z * opening
        inverse = tl.where(token < tokens, tl.rsqrt(tl.sum(gated * gated, 1, keep_dims=True) / WIDTH + eps), 0.0)
        normed, d_normed = gated * inverse, d_out * scale
        d_scale += d_out * normed
        d_gated = (d_normed - normed * (tl.sum(d_normed * normed, 1, keep_dims=True) / WIDTH)) * inverse
        d_z = d_gated * value * opening * (1 + z * (1 - opening))
        tl.store(dx + token * CHANNELS + channel, (d_gated * z * opening).to(dx.dtype.element_ty), mask=mask)
        tl.store(d_gate + token * CHANNELS + channel, d_z.to(d_gate.dtype.element_ty), mask=mask)
    tl.store(by_run + run * CHANNELS + channel, tl.sum(d_scale, 0, keep_dims=True), mask=exists)


def _tiling(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    rows = min(max(TILE // block, 1), RUN)
    return {"ROWS": rows, "BLOCK": block, "num_warps": min(max(rows * block // PER_WARP, 1), 16)}


def forward(x: Tensor, gate: Tensor, weight: Tensor, width: int, eps: float) -> Tensor:
    (tokens, channels), y, tiling = x.shape, x.new_empty(x.shape), _tiling(width)
    grid = (triton.cdiv(tokens, tiling["ROWS"]) * (channels // width),)
    _forward[grid](x, gate, weight, y, eps, tokens, x.stride(0), gate.stride(0), channels, width, **tiling)
    return y


def backward(dy: Tensor, x: Tensor, gate: Tensor, weight: Tensor, width: int, eps: float) -> list[Tensor]:
    (tokens, channels), runs = x.shape, triton.cdiv(len(x), RUN)
    dx, d_gate, by_run = x.new_empty(x.shape), gate.new_empty(x.shape), x.new_empty(runs, channels, dtype=torch.float32)
    shape = (tokens, dy.stride(0), x.stride(0), gate.stride(0), channels, width)
    stages = STAGES if width <= 8192 else 1  # wider rows would overfill shared memory
    _backward[(runs * (channels // width),)](
        dy, x, gate, weight, dx, d_gate, by_run, eps, *shape, RUN, stages, **_tiling(width)
    )
    return [dx, d_gate, by_run.sum(0).to(weight.dtype)]

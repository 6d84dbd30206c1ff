# mypy: disable-error-code="no-untyped-def"
"""The convolution's two passes. A program walks down a run of rows with the last three in its registers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

FORWARD: dict[str, Any] = {"RUN": 64, "BLOCK": 256, "STAGES": 4, "num_warps": 1}
BACKWARD: dict[str, Any] = {"RUN": 128, "BLOCK": 128, "STAGES": 6, "num_warps": 1}


@triton.jit
def _taps(weight, bias, channel, CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    """The weights of a token itself and of the three before it, then the bias; zero where there is none."""
    inside, newest = channel < CHANNELS, weight + channel * WIDTH + (WIDTH - 1)
    w0 = tl.load(newest, mask=inside, other=0.0).to(tl.float32)
    w1 = tl.load(newest - 1, mask=inside & (WIDTH > 1), other=0.0).to(tl.float32)
    w2 = tl.load(newest - 2, mask=inside & (WIDTH > 2), other=0.0).to(tl.float32)
    w3 = tl.load(newest - 3, mask=inside & (WIDTH > 3), other=0.0).to(tl.float32)
    offset = tl.zeros_like(w0) if bias is None else tl.load(bias + channel, mask=inside, other=0.0).to(tl.float32)
    return w0, w1, w2, w3, offset


@triton.jit
def _row(rows, token, tokens, channel, ROW: tl.constexpr, CHANNELS: tl.constexpr):
    mask = (channel < CHANNELS) & (token >= 0) & (token < tokens)
    return tl.load(rows + tl.cast(token, tl.int64) * ROW + channel, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _history(x, positions, token, tokens, channel, ROW: tl.constexpr, CHANNELS: tl.constexpr):
    """The three rows before `token`, as far as its document has them."""
    position = tl.load(positions + token)
    x1 = tl.where(position > 0, _row(x, token - 1, tokens, channel, ROW, CHANNELS), 0.0)
    x2 = tl.where(position > 1, _row(x, token - 2, tokens, channel, ROW, CHANNELS), 0.0)
    x3 = tl.where(position > 2, _row(x, token - 3, tokens, channel, ROW, CHANNELS), 0.0)
    return x1, x2, x3


@triton.jit
def _place(CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's run and channels. Neighbouring programs take neighbouring memory."""
    blocks: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    return tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    x, weight, bias, positions, y, tokens, X_ROW: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    RUN: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    run, channel = _place(CHANNELS, BLOCK)
    w0, w1, w2, w3, offset = _taps(weight, bias, channel, CHANNELS, WIDTH)
    x1, x2, x3 = _history(x, positions, run * RUN, tokens, channel, X_ROW, CHANNELS)
    for token in tl.range(run * RUN, tl.minimum(run * RUN + RUN, tokens), num_stages=STAGES):
        x0, follows = _row(x, token, tokens, channel, X_ROW, CHANNELS), tl.load(positions + token) > 0
        x1, x2, x3 = tl.where(follows, x1, 0.0), tl.where(follows, x2, 0.0), tl.where(follows, x3, 0.0)
        total = offset + w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        out = (total * tl.sigmoid(total)).to(y.dtype.element_ty)
        tl.store(y + tl.cast(token, tl.int64) * CHANNELS + channel, out, mask=channel < CHANNELS)
        x1, x2, x3 = x0, x1, x2


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    dy, x, weight, bias, positions, dx, by_run, tokens,
    DY_ROW: tl.constexpr, X_ROW: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    RUN: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    run, channel = _place(CHANNELS, BLOCK)
    start, end, inside = run * RUN, tl.minimum(run * RUN + RUN, tokens), channel < CHANNELS
    w0, w1, w2, w3, offset = _taps(weight, bias, channel, CHANNELS, WIDTH)
    x1, x2, x3 = _history(x, positions, start, tokens, channel, X_ROW, CHANNELS)
    zero = tl.zeros((BLOCK,), tl.float32)
    dw0, dw1, dw2, dw3, d_offset, dx1, dx2, dx3 = zero, zero, zero, zero, zero, zero, zero, zero
    for token in tl.range(start, end + 3, num_stages=STAGES):  # a row's gradient is complete three rows later
        x0 = _row(x, token, tokens, channel, X_ROW, CHANNELS)
        position = tl.load(positions + token, mask=token < tokens, other=0)
        x1, x2, x3 = tl.where(position > 0, x1, 0.0), tl.where(position > 0, x2, 0.0), tl.where(position > 0, x3, 0.0)
        total = offset + w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        gate = tl.sigmoid(total)
        d_total = _row(dy, token, tokens, channel, DY_ROW, CHANNELS) * gate * (1 + total * (1 - gate))
        done = tl.where(position > 2, dx3 + d_total * w3, dx3).to(dx.dtype.element_ty)
        tl.store(dx + tl.cast(token - 3, tl.int64) * CHANNELS + channel, done, mask=inside & (token - 3 >= start))
        dx3 = tl.where(position > 1, dx2 + d_total * w2, dx2)
        dx2 = tl.where(position > 0, dx1 + d_total * w1, dx1)
        dx1 = d_total * w0
        own = tl.where(token < end, d_total, 0.0)
        dw0, dw1, dw2, dw3, d_offset = dw0 + own * x0, dw1 + own * x1, dw2 + own * x2, dw3 + own * x3, d_offset + own
        x1, x2, x3 = x0, x1, x2
    by_run += run.to(tl.int64) * 5 * CHANNELS + channel
    tl.store(by_run, dw3, mask=inside)
    tl.store(by_run + CHANNELS, dw2, mask=inside)
    tl.store(by_run + 2 * CHANNELS, dw1, mask=inside)
    tl.store(by_run + 3 * CHANNELS, dw0, mask=inside)
    tl.store(by_run + 4 * CHANNELS, d_offset, mask=inside)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor) -> Tensor:
    (tokens, channels), y = x.shape, x.new_empty(x.shape)
    grid = (triton.cdiv(tokens, FORWARD["RUN"]) * triton.cdiv(channels, FORWARD["BLOCK"]),)
    _forward[grid](x, weight, bias, positions, y, tokens, x.stride(0), *weight.shape, **FORWARD)
    return y


def backward(dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor) -> list[Tensor]:
    (tokens, channels), runs = x.shape, triton.cdiv(len(x), BACKWARD["RUN"])
    dx, by_run = x.new_empty(x.shape), x.new_empty((runs, 5, channels), dtype=torch.float32)
    grid, rows = (runs * triton.cdiv(channels, BACKWARD["BLOCK"]),), (dy.stride(0), x.stride(0))
    _backward[grid](dy, x, weight, bias, positions, dx, by_run, tokens, *rows, *weight.shape, **BACKWARD)
    totals = by_run.sum(0)
    d_weight = weight.new_empty(weight.shape).copy_(totals[4 - weight.shape[1] : 4].T)
    return [dx, d_weight] + ([] if bias is None else [totals[4].to(bias.dtype, copy=True)])

# mypy: disable-error-code="no-untyped-def"
"""The convolution's two passes. A program walks down a block of tokens, with the last three in its registers.

A digit in a name counts tokens back: `x0` is the current token's input, `x3` that of three tokens before, and `w3` is
the weight that multiplies `x3`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

FORWARD_CONFIG: dict[str, Any] = {"BLOCK_TOKENS": 64, "BLOCK_CHANNELS": 256, "STAGES": 4, "num_warps": 1}
BACKWARD_CONFIG: dict[str, Any] = {"BLOCK_TOKENS": 128, "BLOCK_CHANNELS": 128, "STAGES": 6, "num_warps": 1}
TAPS = 4  # a narrower convolution runs with zeros for its oldest taps


@triton.jit
def _load_weights(weight_ptr, bias_ptr, channel, CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    """Returns the four taps and the bias, with zeros for those that the convolution lacks."""
    mask = channel < CHANNELS
    newest_ptrs = weight_ptr + channel * WIDTH + (WIDTH - 1)
    w0 = tl.load(newest_ptrs, mask=mask, other=0.0).to(tl.float32)
    w1 = tl.load(newest_ptrs - 1, mask=mask & (WIDTH > 1), other=0.0).to(tl.float32)
    w2 = tl.load(newest_ptrs - 2, mask=mask & (WIDTH > 2), other=0.0).to(tl.float32)
    w3 = tl.load(newest_ptrs - 3, mask=mask & (WIDTH > 3), other=0.0).to(tl.float32)
    bias = tl.zeros_like(w0) if bias_ptr is None else tl.load(bias_ptr + channel, mask=mask, other=0.0).to(tl.float32)
    return w0, w1, w2, w3, bias


@triton.jit
def _load_row(ptr, token, tokens, channel, STRIDE: tl.constexpr, CHANNELS: tl.constexpr):
    mask = (channel < CHANNELS) & (token >= 0) & (token < tokens)
    return tl.load(ptr + tl.cast(token, tl.int64) * STRIDE + channel, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _load_history(x_ptr, positions_ptr, token, tokens, channel, STRIDE: tl.constexpr, CHANNELS: tl.constexpr):
    """Returns the three rows before `token`, with zeros for those outside its document."""
    position = tl.load(positions_ptr + token)
    x1 = tl.where(position > 0, _load_row(x_ptr, token - 1, tokens, channel, STRIDE, CHANNELS), 0.0)
    x2 = tl.where(position > 1, _load_row(x_ptr, token - 2, tokens, channel, STRIDE, CHANNELS), 0.0)
    x3 = tl.where(position > 2, _load_row(x_ptr, token - 3, tokens, channel, STRIDE, CHANNELS), 0.0)
    return x1, x2, x3


@triton.jit
def _this_programs_block(CHANNELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr):
    """Returns the index of the block of tokens, and the channels. Neighbouring programs take neighbouring memory."""
    channel_blocks: tl.constexpr = (CHANNELS + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS
    token_block = tl.program_id(0) // channel_blocks
    channel = tl.program_id(0) % channel_blocks * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    return token_block, channel


@triton.jit(do_not_specialize=["tokens"])
def _convolution_forward_kernel(
    x_ptr, weight_ptr, bias_ptr, positions_ptr, y_ptr, tokens,
    X_STRIDE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    token_block, channel = _this_programs_block(CHANNELS, BLOCK_CHANNELS)
    w0, w1, w2, w3, bias = _load_weights(weight_ptr, bias_ptr, channel, CHANNELS, WIDTH)
    start = token_block * BLOCK_TOKENS
    x1, x2, x3 = _load_history(x_ptr, positions_ptr, start, tokens, channel, X_STRIDE, CHANNELS)
    for token in tl.range(start, tl.minimum(start + BLOCK_TOKENS, tokens), num_stages=STAGES):
        x0 = _load_row(x_ptr, token, tokens, channel, X_STRIDE, CHANNELS)
        continues_document = tl.load(positions_ptr + token) > 0
        x1 = tl.where(continues_document, x1, 0.0)
        x2 = tl.where(continues_document, x2, 0.0)
        x3 = tl.where(continues_document, x3, 0.0)
        conv = bias + w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        y = (conv * tl.sigmoid(conv)).to(y_ptr.dtype.element_ty)
        tl.store(y_ptr + tl.cast(token, tl.int64) * CHANNELS + channel, y, mask=channel < CHANNELS)
        x1, x2, x3 = x0, x1, x2


@triton.jit(do_not_specialize=["tokens"])
def _convolution_backward_kernel(
    dy_ptr, x_ptr, weight_ptr, bias_ptr, positions_ptr, dx_ptr, partials_ptr, tokens,
    DY_STRIDE: tl.constexpr, X_STRIDE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """`partials_ptr` is [blocks of tokens, 5, CHANNELS]: the gradients of the taps, oldest first, and of the bias."""
    token_block, channel = _this_programs_block(CHANNELS, BLOCK_CHANNELS)
    start = token_block * BLOCK_TOKENS
    end = tl.minimum(start + BLOCK_TOKENS, tokens)
    mask = channel < CHANNELS
    w0, w1, w2, w3, bias = _load_weights(weight_ptr, bias_ptr, channel, CHANNELS, WIDTH)
    x1, x2, x3 = _load_history(x_ptr, positions_ptr, start, tokens, channel, X_STRIDE, CHANNELS)
    zero = tl.zeros((BLOCK_CHANNELS,), tl.float32)
    dw0, dw1, dw2, dw3, d_bias = zero, zero, zero, zero, zero
    dx1, dx2, dx3 = zero, zero, zero

    for token in tl.range(start, end + 3, num_stages=STAGES):  # a token's gradient is complete three tokens later
        x0 = _load_row(x_ptr, token, tokens, channel, X_STRIDE, CHANNELS)
        position = tl.load(positions_ptr + token, mask=token < tokens, other=0)
        x1 = tl.where(position > 0, x1, 0.0)
        x2 = tl.where(position > 0, x2, 0.0)
        x3 = tl.where(position > 0, x3, 0.0)
        conv = bias + w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        sigmoid = tl.sigmoid(conv)
        dy = _load_row(dy_ptr, token, tokens, channel, DY_STRIDE, CHANNELS)
        d_conv = dy * sigmoid * (1 + conv * (1 - sigmoid))

        complete_dx = tl.where(position > 2, dx3 + d_conv * w3, dx3).to(dx_ptr.dtype.element_ty)
        dx_ptrs = dx_ptr + tl.cast(token - 3, tl.int64) * CHANNELS + channel
        tl.store(dx_ptrs, complete_dx, mask=mask & (token - 3 >= start))
        dx3 = tl.where(position > 1, dx2 + d_conv * w2, dx2)
        dx2 = tl.where(position > 0, dx1 + d_conv * w1, dx1)
        dx1 = d_conv * w0

        d_conv_in_block = tl.where(token < end, d_conv, 0.0)  # the next program counts the three tokens past the end
        dw0 += d_conv_in_block * x0
        dw1 += d_conv_in_block * x1
        dw2 += d_conv_in_block * x2
        dw3 += d_conv_in_block * x3
        d_bias += d_conv_in_block
        x1, x2, x3 = x0, x1, x2

    partial_ptrs = partials_ptr + (token_block.to(tl.int64) * 5 * CHANNELS + channel)
    tl.store(partial_ptrs, dw3, mask=mask)
    tl.store(partial_ptrs + CHANNELS, dw2, mask=mask)
    tl.store(partial_ptrs + 2 * CHANNELS, dw1, mask=mask)
    tl.store(partial_ptrs + 3 * CHANNELS, dw0, mask=mask)
    tl.store(partial_ptrs + 4 * CHANNELS, d_bias, mask=mask)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor) -> Tensor:
    tokens, channels = x.shape
    token_blocks = triton.cdiv(tokens, FORWARD_CONFIG["BLOCK_TOKENS"])
    channel_blocks = triton.cdiv(channels, FORWARD_CONFIG["BLOCK_CHANNELS"])
    y = x.new_empty(x.shape)
    _convolution_forward_kernel[(token_blocks * channel_blocks,)](
        x, weight, bias, positions, y, tokens,
        X_STRIDE=x.stride(0), CHANNELS=channels, WIDTH=weight.shape[1], **FORWARD_CONFIG,
    )  # fmt: skip
    return y


def backward(dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor) -> list[Tensor]:
    tokens, channels = x.shape
    width = weight.shape[1]
    token_blocks = triton.cdiv(tokens, BACKWARD_CONFIG["BLOCK_TOKENS"])
    channel_blocks = triton.cdiv(channels, BACKWARD_CONFIG["BLOCK_CHANNELS"])
    dx = x.new_empty(x.shape)
    partials = x.new_empty((token_blocks, TAPS + 1, channels), dtype=torch.float32)
    _convolution_backward_kernel[(token_blocks * channel_blocks,)](
        dy, x, weight, bias, positions, dx, partials, tokens,
        DY_STRIDE=dy.stride(0), X_STRIDE=x.stride(0), CHANNELS=channels, WIDTH=width, **BACKWARD_CONFIG,
    )  # fmt: skip
    totals = partials.sum(0)
    d_weight = weight.new_empty(weight.shape).copy_(totals[TAPS - width : TAPS].T)
    if bias is None:
        return [dx, d_weight]
    return [dx, d_weight, totals[TAPS].to(bias.dtype, copy=True)]

# mypy: disable-error-code="no-untyped-def"
"""The gated norm's two passes. A program holds one whole group of channels, for one token or for a few."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_ELEMENTS = 2048  # that a program holds at once, unless a group is wider
ELEMENTS_PER_WARP = 512
BACKWARD_TOKENS = 64  # over which one program sums the weight's gradient
STAGES = 3
MAX_PIPELINED_WIDTH = 8192  # several stages of a wider group would overfill shared memory


@triton.jit
def _load_fp32(ptr, token, channel, mask, STRIDE: tl.constexpr):
    return tl.load(ptr + token * STRIDE + channel, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _rstd(x, eps, GROUP_WIDTH: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / GROUP_WIDTH + eps)


@triton.jit
def _norm_backward(d_normed, normed, rstd, GROUP_WIDTH: tl.constexpr):
    return (d_normed - normed * (tl.sum(d_normed * normed, 1, keep_dims=True) / GROUP_WIDTH)) * rstd


@triton.jit
def _this_programs_block(CHANNELS: tl.constexpr, GROUP_WIDTH: tl.constexpr, BLOCK_CHANNELS: tl.constexpr):
    """Returns the index of the block of tokens, the group's channels, and their mask."""
    groups: tl.constexpr = CHANNELS // GROUP_WIDTH
    column = tl.arange(0, BLOCK_CHANNELS)[None, :]
    token_block = (tl.program_id(0) // groups).to(tl.int64)
    channel = tl.program_id(0) % groups * GROUP_WIDTH + column
    return token_block, channel, column < GROUP_WIDTH


@triton.jit(do_not_specialize=["tokens"])
def _gated_norm_forward_kernel(
    x_ptr, gate_ptr, weight_ptr, y_ptr, eps, tokens,
    X_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, CHANNELS: tl.constexpr, GROUP_WIDTH: tl.constexpr,
    NORM_FIRST: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    token_block, channel, channel_mask = _this_programs_block(CHANNELS, GROUP_WIDTH, BLOCK_CHANNELS)
    token = token_block * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    mask = channel_mask & (token < tokens)
    gate = _load_fp32(gate_ptr, token, channel, mask, GATE_STRIDE)
    x = _load_fp32(x_ptr, token, channel, mask, X_STRIDE)
    gated = x * gate * tl.sigmoid(gate)
    rstd = _rstd(x if NORM_FIRST else gated, eps, GROUP_WIDTH)
    y = gated * rstd * tl.load(weight_ptr + channel, mask=channel_mask, other=0.0).to(tl.float32)
    tl.store(y_ptr + token * CHANNELS + channel, y.to(y_ptr.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["tokens"])
def _gated_norm_backward_kernel(
    dy_ptr, x_ptr, gate_ptr, weight_ptr, dx_ptr, d_gate_ptr, d_weight_partials_ptr, eps, tokens,
    DY_STRIDE: tl.constexpr, X_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr, GROUP_WIDTH: tl.constexpr, TOKENS_PER_PROGRAM: tl.constexpr, STAGES: tl.constexpr,
    NORM_FIRST: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    token_block, channel, channel_mask = _this_programs_block(CHANNELS, GROUP_WIDTH, BLOCK_CHANNELS)
    weight = tl.load(weight_ptr + channel, mask=channel_mask, other=0.0).to(tl.float32)
    d_weight = tl.zeros((BLOCK_TOKENS, BLOCK_CHANNELS), tl.float32)
    for start in tl.range(0, TOKENS_PER_PROGRAM, BLOCK_TOKENS, num_stages=STAGES):
        token = token_block * TOKENS_PER_PROGRAM + start + tl.arange(0, BLOCK_TOKENS)[:, None]
        mask = channel_mask & (token < tokens)
        x = _load_fp32(x_ptr, token, channel, mask, X_STRIDE)
        gate = _load_fp32(gate_ptr, token, channel, mask, GATE_STRIDE)
        dy = _load_fp32(dy_ptr, token, channel, mask, DY_STRIDE)

        sigmoid = tl.sigmoid(gate)
        activated = gate * sigmoid
        rstd = tl.where(token < tokens, _rstd(x if NORM_FIRST else x * activated, eps, GROUP_WIDTH), 0.0)
        unweighted = x * activated * rstd

        d_weight += dy * unweighted
        d_unweighted = dy * weight
        if NORM_FIRST:
            dx = _norm_backward(d_unweighted * activated, x * rstd, rstd, GROUP_WIDTH)
            d_activated = d_unweighted * x * rstd
        else:
            d_gated = _norm_backward(d_unweighted, unweighted, rstd, GROUP_WIDTH)
            dx = d_gated * activated
            d_activated = d_gated * x
        d_gate = d_activated * sigmoid * (1 + gate * (1 - sigmoid))
        tl.store(dx_ptr + token * CHANNELS + channel, dx.to(dx_ptr.dtype.element_ty), mask=mask)
        tl.store(d_gate_ptr + token * CHANNELS + channel, d_gate.to(d_gate_ptr.dtype.element_ty), mask=mask)
    partial_ptrs = d_weight_partials_ptr + token_block * CHANNELS + channel
    tl.store(partial_ptrs, tl.sum(d_weight, 0, keep_dims=True), mask=channel_mask)


def _config(group_width: int) -> dict[str, int]:
    block_channels = triton.next_power_of_2(group_width)
    block_tokens = min(max(TILE_ELEMENTS // block_channels, 1), BACKWARD_TOKENS)
    num_warps = min(max(block_tokens * block_channels // ELEMENTS_PER_WARP, 1), 16)
    return {"BLOCK_TOKENS": block_tokens, "BLOCK_CHANNELS": block_channels, "num_warps": num_warps}


def forward(x: Tensor, gate: Tensor, weight: Tensor, group_width: int, eps: float, norm_first: bool) -> Tensor:
    tokens, channels = x.shape
    config = _config(group_width)
    token_blocks = triton.cdiv(tokens, config["BLOCK_TOKENS"])
    y = x.new_empty(x.shape)
    _gated_norm_forward_kernel[(token_blocks * (channels // group_width),)](
        x, gate, weight, y, eps, tokens,
        X_STRIDE=x.stride(0), GATE_STRIDE=gate.stride(0), CHANNELS=channels, GROUP_WIDTH=group_width,
        NORM_FIRST=norm_first, **config,
    )  # fmt: skip
    return y


def backward(
    dy: Tensor, x: Tensor, gate: Tensor, weight: Tensor, group_width: int, eps: float, norm_first: bool
) -> list[Tensor]:
    tokens, channels = x.shape
    token_blocks = triton.cdiv(tokens, BACKWARD_TOKENS)
    stages = STAGES if group_width <= MAX_PIPELINED_WIDTH else 1
    dx = x.new_empty(x.shape)
    d_gate = gate.new_empty(x.shape)
    d_weight_partials = x.new_empty((token_blocks, channels), dtype=torch.float32)
    _gated_norm_backward_kernel[(token_blocks * (channels // group_width),)](
        dy, x, gate, weight, dx, d_gate, d_weight_partials, eps, tokens,
        DY_STRIDE=dy.stride(0), X_STRIDE=x.stride(0), GATE_STRIDE=gate.stride(0), CHANNELS=channels,
        GROUP_WIDTH=group_width, TOKENS_PER_PROGRAM=BACKWARD_TOKENS, STAGES=stages, NORM_FIRST=norm_first,
        **_config(group_width),
    )  # fmt: skip
    return [dx, d_gate, d_weight_partials.sum(0).to(weight.dtype)]

# mypy: disable-error-code="no-untyped-def"
"""The kernels behind `split_rotated`, for a head_dim that is a power of 2.

The rotation pairs a head's first half with its second, so a head is held as `x1` and `x2`, of HALF channels each.
A loop over `is_key` runs twice at compile time, for the queries and then for the keys.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

ELEMENTS_PER_WARP = 256


@triton.jit
def _load_halves(ptrs, mask):
    """`ptrs` is [rows, HALF], and points at the first half of a head in each row."""
    x1 = tl.load(ptrs, mask=mask, other=0.0).to(tl.float32)
    x2 = tl.load(ptrs + ptrs.shape[1], mask=mask, other=0.0).to(tl.float32)
    return x1, x2


@triton.jit
def _store_halves(ptrs, x1, x2, mask):
    tl.store(ptrs, x1.to(ptrs.dtype.element_ty), mask=mask)
    tl.store(ptrs + ptrs.shape[1], x2.to(ptrs.dtype.element_ty), mask=mask)


@triton.jit
def _load_heads(ptr, HEADS: tl.constexpr, HALF: tl.constexpr):
    """Loads the halves of one token's heads."""
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    return _load_halves(ptr + (head * (2 * HALF) + tl.arange(0, HALF)[None, :]), head < HEADS)


@triton.jit
def _store_heads(ptr, x1, x2, HEADS: tl.constexpr, HALF: tl.constexpr):
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    _store_halves(ptr + (head * (2 * HALF) + tl.arange(0, HALF)[None, :]), x1, x2, head < HEADS)


@triton.jit
def _mean_over_head(x1, x2):
    return tl.sum(x1 + x2, 1, keep_dims=True) / (2 * x1.shape[1])


@triton.jit
def _rotary_forward_kernel(
    qkv_ptr, q_ptr, k_ptr, v_ptr, norm_weights_ptr, eps, cos_ptr, sin_ptr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    """A program takes one token."""
    token = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, HALF)[None, :]
    cos = tl.load(cos_ptr + token * HALF + channel)
    sin = tl.load(sin_ptr + (2 * token + 1) * HALF + channel)
    qkv_ptr += token * (HEADS + 2 * KV_HEADS) * 2 * HALF
    for is_key in tl.static_range(2):
        x1, x2 = _load_heads(qkv_ptr + is_key * HEADS * 2 * HALF, KV_HEADS if is_key else HEADS, HALF)
        if norm_weights_ptr is not None:
            rstd = tl.rsqrt(_mean_over_head(x1 * x1, x2 * x2) + eps)
            weight1, weight2 = _load_heads(norm_weights_ptr + is_key * 2 * HALF, 1, HALF)
            x1 = x1 * rstd * weight1
            x2 = x2 * rstd * weight2
        y1 = x1 * cos - x2 * sin
        y2 = x2 * cos + x1 * sin
        if is_key:
            _store_heads(k_ptr + token * KV_HEADS * 2 * HALF, y1, y2, KV_HEADS, HALF)
        else:
            _store_heads(q_ptr + token * HEADS * 2 * HALF, y1, y2, HEADS, HALF)
    v_ptr += token * KV_HEADS * 2 * HALF
    v1, v2 = _load_heads(qkv_ptr + (HEADS + KV_HEADS) * 2 * HALF, KV_HEADS, HALF)
    _store_heads(v_ptr, v1, v2, KV_HEADS, HALF)


@triton.jit
def _rotary_backward_kernel(
    d_qkv_ptr, dq_ptr, dk_ptr, dv_ptr, cos_ptr, sin_ptr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr
):
    """A program takes one token."""
    token = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, HALF)[None, :]
    cos = tl.load(cos_ptr + token * HALF + channel)
    sin = tl.load(sin_ptr + (2 * token + 1) * HALF + channel)
    d_qkv_ptr += token * (HEADS + 2 * KV_HEADS) * 2 * HALF
    for is_key in tl.static_range(2):
        if is_key:
            dy1, dy2 = _load_heads(dk_ptr + token * KV_HEADS * 2 * HALF, KV_HEADS, HALF)
        else:
            dy1, dy2 = _load_heads(dq_ptr + token * HEADS * 2 * HALF, HEADS, HALF)
        dx1 = dy1 * cos + dy2 * sin
        dx2 = dy2 * cos - dy1 * sin
        _store_heads(d_qkv_ptr + is_key * HEADS * 2 * HALF, dx1, dx2, KV_HEADS if is_key else HEADS, HALF)
    d_qkv_ptr += (HEADS + KV_HEADS) * 2 * HALF
    dv1, dv2 = _load_heads(dv_ptr + token * KV_HEADS * 2 * HALF, KV_HEADS, HALF)
    _store_heads(d_qkv_ptr, dv1, dv2, KV_HEADS, HALF)


@triton.jit(do_not_specialize=["tokens"])
def _rotary_norm_backward_kernel(
    d_qkv_ptr, dq_ptr, dk_ptr, dv_ptr, qkv_ptr, d_weight_partials_ptr, norm_weights_ptr, eps, cos_ptr, sin_ptr, tokens,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
):  # fmt: skip
    """One warp takes a few tokens, head by head, so that the norm weights' gradients are summed in its registers."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    channel = tl.arange(0, HALF)[None, :]
    mask = token < tokens
    row_offsets = token * (HEADS + 2 * KV_HEADS) * 2 * HALF + channel
    cos = tl.load(cos_ptr + token * HALF + channel, mask=mask, other=0.0)
    sin = tl.load(sin_ptr + (2 * token + 1) * HALF + channel, mask=mask, other=0.0)
    for is_key in tl.static_range(2):
        if is_key:
            dy_ptrs = dk_ptr + token * KV_HEADS * 2 * HALF + channel
        else:
            dy_ptrs = dq_ptr + token * HEADS * 2 * HALF + channel
        weight1, weight2 = _load_halves(norm_weights_ptr + is_key * 2 * HALF + channel, True)
        d_weight1 = tl.zeros((BLOCK_TOKENS, HALF), tl.float32)
        d_weight2 = tl.zeros((BLOCK_TOKENS, HALF), tl.float32)
        for head in tl.range(KV_HEADS if is_key else HEADS):
            dy1, dy2 = _load_halves(dy_ptrs + head * 2 * HALF, mask)
            offsets = row_offsets + (is_key * HEADS + head) * 2 * HALF
            # Back through the rotation, to the gradient of the norm's output.
            d_out1 = dy1 * cos + dy2 * sin
            d_out2 = dy2 * cos - dy1 * sin
            # Back through the norm, which is recomputed.
            x1, x2 = _load_halves(qkv_ptr + offsets, mask)
            rstd = tl.where(mask, tl.rsqrt(_mean_over_head(x1 * x1, x2 * x2) + eps), 0.0)
            normed1 = x1 * rstd
            normed2 = x2 * rstd
            d_weight1 += d_out1 * normed1
            d_weight2 += d_out2 * normed2
            d_normed1 = d_out1 * weight1
            d_normed2 = d_out2 * weight2
            projection = _mean_over_head(d_normed1 * normed1, d_normed2 * normed2)
            dx_ptrs = d_qkv_ptr + offsets
            dx1 = (d_normed1 - normed1 * projection) * rstd
            dx2 = (d_normed2 - normed2 * projection) * rstd
            _store_halves(dx_ptrs, dx1, dx2, mask)
        partial1 = tl.sum(d_weight1, 0, keep_dims=True)
        partial2 = tl.sum(d_weight2, 0, keep_dims=True)
        partial_ptrs = d_weight_partials_ptr + (2 * tl.program_id(0) + is_key) * 2 * HALF + channel
        _store_halves(partial_ptrs, partial1, partial2, True)
    for head in tl.range(KV_HEADS):
        dv1, dv2 = _load_halves(dv_ptr + (token * KV_HEADS + head) * 2 * HALF + channel, mask)
        _store_halves(d_qkv_ptr + row_offsets + (HEADS + KV_HEADS + head) * 2 * HALF, dv1, dv2, mask)


def forward(
    qkv: Tensor, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, norm_weights: Tensor | None, eps: float
) -> None:
    """Fills in `q`, `k` and `v`."""
    tokens, heads, head_dim = q.shape
    _rotary_forward_kernel[(tokens,)](
        qkv, q, k, v, norm_weights, eps, cos, sin,
        HEADS=heads, KV_HEADS=k.shape[1], HALF=head_dim // 2, num_warps=_num_warps(heads),
    )  # fmt: skip


def backward(d_qkv: Tensor, dq: Tensor, dk: Tensor, dv: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Fills in `d_qkv`."""
    tokens, heads, head_dim = dq.shape
    _rotary_backward_kernel[(tokens,)](
        d_qkv, dq, dk, dv, cos, sin, HEADS=heads, KV_HEADS=dk.shape[1], HALF=head_dim // 2, num_warps=_num_warps(heads)
    )


def backward_with_norm(
    d_qkv: Tensor, d_norm_weights: Tensor, dq: Tensor, dk: Tensor, dv: Tensor,
    cos: Tensor, sin: Tensor, qkv: Tensor, norm_weights: Tensor, eps: float,
) -> None:  # fmt: skip
    """Fills in `d_qkv` and `d_norm_weights`."""
    tokens, heads, head_dim = dq.shape
    block_tokens = max(2 * ELEMENTS_PER_WARP // head_dim, 1)  # a load takes half of each token's head
    programs = triton.cdiv(tokens, block_tokens)
    d_weight_partials = norm_weights.new_empty((programs, *norm_weights.shape), dtype=torch.float32)
    _rotary_norm_backward_kernel[(programs,)](
        d_qkv, dq, dk, dv, qkv, d_weight_partials, norm_weights, eps, cos, sin, tokens,
        HEADS=heads, KV_HEADS=dk.shape[1], HALF=head_dim // 2, BLOCK_TOKENS=block_tokens, num_warps=1,
    )  # fmt: skip
    d_norm_weights.copy_(d_weight_partials.sum(dim=0))


def _num_warps(heads: int) -> int:
    return min(max(triton.next_power_of_2(heads) // 4, 2), 8)

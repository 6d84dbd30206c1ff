# mypy: disable-error-code="no-untyped-def"
"""The scan's backward pass. It recomputes the states, so the forward pass saves only its inputs.

A *source* token writes to the state through x and B, and a later *target* token reads from it through C. The gradient
of a token's log decay is a sum over all pairs of a source before that token and a target from it on. Those pairs are
summed as they are: the shorter way, a difference of two running sums, cancels badly in bf16.

Sizes and the table of decays are as in `scan_triton.py`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from motley.kernels.mamba.scan_triton import (
    CHUNK,
    DECAY,
    DELTA,
    DELTA_TO_END,
    LOG_DECAY,
    MAX_HEADS_PER_PROGRAM,
    ScanSizes,
    decay_table,
    field_at_end,
    load_chunk,
    load_field,
    load_state,
    pass_states,
    softplus,
    store_chunk,
    this_programs_block,
)

# The table of sums is [chunks, H, SUM_FIELDS, CHUNK], with these fields for each token.
PAIRS_WITHIN = tl.constexpr(0)  # over pairs within the chunk that span the token
PAIRS_FROM_BEFORE = tl.constexpr(1)  # over pairs of a source before the chunk, and the token as the target
PAIRS_TO_AFTER = tl.constexpr(2)  # over pairs of the token as the source, and a target after the chunk
PAIRS_ACROSS = tl.constexpr(3)  # over pairs that span the whole chunk; its entries are by channel, not by token
D_DELTA = tl.constexpr(4)  # the gradient of the token's step size, but for the part that passes through the decay
D_SKIP = tl.constexpr(5)  # the token's part of the gradient of D
SUM_FIELDS = tl.constexpr(6)

D_SCORES_STAGES = 3
DC_STAGES = 2
DX_DB_STAGES = 2


@triton.jit
def _sum_pointers(sums_ptr, slot, FIELD: tl.constexpr):
    return sums_ptr + (slot * SUM_FIELDS + FIELD) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def _d_scores_pointers(d_scores_ptr):
    """Points at this program's [target, source]."""
    t = tl.arange(0, CHUNK)
    return d_scores_ptr + tl.program_id(0).to(tl.int64) * (CHUNK * CHUNK) + (t[:, None] * CHUNK + t[None, :])


@triton.jit(do_not_specialize=["tokens"])
def _chunk_scan_d_scores_kernel(
    x_ptr, B_ptr, C_ptr, dy_ptr, table_ptr, d_scores_ptr, sums_ptr, tokens,
    X_STRIDE: tl.constexpr, B_STRIDE: tl.constexpr, C_STRIDE: tl.constexpr, DY_STRIDE: tl.constexpr,
    H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The gradient of a chunk's scores `C @ B.T`, summed over a block of heads. Also PAIRS_WITHIN and D_SKIP."""
    chunk, head_block, group = this_programs_block(H, G, HEADS_PER_PROGRAM)
    t = tl.arange(0, CHUNK)
    B = load_chunk(B_ptr + group * N, chunk, tokens, B_STRIDE, N, BLOCK_N)
    C = load_chunk(C_ptr + group * N, chunk, tokens, C_STRIDE, N, BLOCK_N)
    scores = tl.dot(C, tl.trans(B))  # [target, source]
    is_earlier = (t[:, None] < t[None, :]).to(tl.float32).to(C.dtype)
    d_scores = tl.zeros((CHUNK, CHUNK), tl.float32)
    for index in tl.range(HEADS_PER_PROGRAM, num_stages=STAGES):
        head = head_block * HEADS_PER_PROGRAM + index
        slot = chunk * H + head
        x = load_chunk(x_ptr + head * P, chunk, tokens, X_STRIDE, P, BLOCK_P)
        dy = load_chunk(dy_ptr + head * P, chunk, tokens, DY_STRIDE, P, BLOCK_P)
        delta = load_field(table_ptr, slot, DELTA)
        log_decay = load_field(table_ptr, slot, LOG_DECAY)

        dy_x = tl.dot(dy, tl.trans(x))
        tl.store(_sum_pointers(sums_ptr, slot, D_SKIP), tl.sum(tl.where(t[:, None] == t[None, :], dy_x, 0.0), 1))
        pair_decay = tl.exp2(tl.minimum(log_decay[:, None] - log_decay[None, :], 0.0))
        head_d_scores = dy_x * pair_decay * delta[None, :]
        d_scores += head_d_scores
        spans = tl.dot((head_d_scores * scores).to(C.dtype), is_earlier)  # [target, token], over earlier sources
        tl.store(_sum_pointers(sums_ptr, slot, PAIRS_WITHIN), tl.sum(tl.where(t[:, None] >= t[None, :], spans, 0.0), 0))
    tl.store(_d_scores_pointers(d_scores_ptr), tl.where(t[:, None] >= t[None, :], d_scores, 0.0).to(C.dtype))


@triton.jit(do_not_specialize=["tokens"])
def _chunk_scan_dc_kernel(
    B_ptr, C_ptr, dy_ptr, table_ptr, states_ptr, d_states_ptr, d_scores_ptr, dC_ptr, sums_ptr, tokens,
    X_STRIDE: tl.constexpr, B_STRIDE: tl.constexpr, C_STRIDE: tl.constexpr, DY_STRIDE: tl.constexpr,
    H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The targets' side: the part of dC from a block of heads. Also PAIRS_ACROSS and PAIRS_FROM_BEFORE."""
    chunk, head_block, group = this_programs_block(H, G, HEADS_PER_PROGRAM)
    p = tl.arange(0, BLOCK_P)
    d_scores = tl.load(_d_scores_pointers(d_scores_ptr))
    B = load_chunk(B_ptr + group * N, chunk, tokens, B_STRIDE, N, BLOCK_N)
    dC = tl.dot(d_scores, B)
    C = load_chunk(C_ptr + group * N, chunk, tokens, C_STRIDE, N, BLOCK_N)
    for index in tl.range(HEADS_PER_PROGRAM, num_stages=STAGES):
        head = head_block * HEADS_PER_PROGRAM + index
        slot = chunk * H + head
        dy = load_chunk(dy_ptr + head * P, chunk, tokens, DY_STRIDE, P, BLOCK_P)
        state = load_state(states_ptr, slot, BLOCK_P, BLOCK_N)
        d_state = load_state(d_states_ptr, slot, BLOCK_P, BLOCK_N)
        decay = load_field(table_ptr, slot, DECAY)

        # The diagonal of a matmul, since an elementwise product of two states would take too many registers.
        across = tl.sum(tl.where(p[:, None] == p[None, :], tl.dot(state, tl.trans(d_state)), 0.0), 1)
        tl.store(_sum_pointers(sums_ptr, slot, PAIRS_ACROSS), tl.sum(tl.reshape(across, (BLOCK_P // CHUNK, CHUNK)), 0))
        tl.store(_sum_pointers(sums_ptr, slot, PAIRS_FROM_BEFORE), tl.sum(tl.dot(C, tl.trans(state)) * dy, 1) * decay)
        dC = tl.dot((dy * decay[:, None]).to(C.dtype), state, dC)
    store_chunk(dC_ptr + head_block * N, dC, chunk, tokens, H // HEADS_PER_PROGRAM * N, N)


@triton.jit(do_not_specialize=["tokens"])
def _chunk_scan_dx_db_kernel(
    x_ptr, B_ptr, C_ptr, D_ptr, dy_ptr, table_ptr, d_states_ptr, d_scores_ptr, dx_ptr, dB_ptr, sums_ptr, tokens,
    X_STRIDE: tl.constexpr, B_STRIDE: tl.constexpr, C_STRIDE: tl.constexpr, DY_STRIDE: tl.constexpr,
    H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The sources' side: dx, and the part of dB from a block of heads. Also PAIRS_TO_AFTER and D_DELTA."""
    chunk, head_block, group = this_programs_block(H, G, HEADS_PER_PROGRAM)
    t = tl.arange(0, CHUNK)
    B = load_chunk(B_ptr + group * N, chunk, tokens, B_STRIDE, N, BLOCK_N)
    C = load_chunk(C_ptr + group * N, chunk, tokens, C_STRIDE, N, BLOCK_N)
    scoresT = tl.where(t[:, None] <= t[None, :], tl.dot(B, tl.trans(C)), 0.0).to(B.dtype)  # [source, target]
    d_scores = tl.load(_d_scores_pointers(d_scores_ptr))
    dB = tl.dot(tl.trans(d_scores), C)
    for index in tl.range(HEADS_PER_PROGRAM, num_stages=STAGES):
        head = head_block * HEADS_PER_PROGRAM + index
        slot = chunk * H + head
        x = load_chunk(x_ptr + head * P, chunk, tokens, X_STRIDE, P, BLOCK_P)
        dy = load_chunk(dy_ptr + head * P, chunk, tokens, DY_STRIDE, P, BLOCK_P)
        d_state = load_state(d_states_ptr, slot, BLOCK_P, BLOCK_N)
        delta = load_field(table_ptr, slot, DELTA)
        log_decay = load_field(table_ptr, slot, LOG_DECAY)
        log_decay_at_end = tl.load(field_at_end(table_ptr, slot, LOG_DECAY))

        # The gradient of `x × delta`: first from targets in later chunks, and then from those in this one.
        d_scaled_x = tl.dot(B, tl.trans(d_state)) * tl.exp2(log_decay_at_end - log_decay)[:, None]
        tl.store(_sum_pointers(sums_ptr, slot, PAIRS_TO_AFTER), tl.sum(d_scaled_x * x, 1) * delta)
        pair_decayT = tl.exp2(tl.minimum(log_decay[None, :] - log_decay[:, None], 0.0))
        d_scaled_x = tl.dot((scoresT * pair_decayT).to(B.dtype), dy, d_scaled_x)
        tl.store(_sum_pointers(sums_ptr, slot, D_DELTA), tl.sum(d_scaled_x * x, 1))

        dx = d_scaled_x * delta[:, None] + tl.load(D_ptr + head).to(tl.float32) * dy
        store_chunk(dx_ptr + head * P, dx, chunk, tokens, H * P, P)
        delta_to_end = load_field(table_ptr, slot, DELTA_TO_END)
        dB = tl.dot((x * delta_to_end[:, None]).to(B.dtype), d_state, dB)
    store_chunk(dB_ptr + head_block * N, dB, chunk, tokens, H // HEADS_PER_PROGRAM * N, N)


@triton.jit(do_not_specialize=["tokens"])
def _chunk_cumsum_backward_kernel(
    dt_ptr, A_ptr, dt_bias_ptr, table_ptr, sums_ptr, d_dt_ptr, partials_ptr, dt_min, dt_max, tokens,
    DT_STRIDE: tl.constexpr, H: tl.constexpr, BLOCK_H: tl.constexpr,
):  # fmt: skip
    """The gradient of dt. `partials_ptr` is [chunks, 3, H]: each chunk's part of the gradients of A, D and dt_bias."""
    chunk = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    t = tl.arange(0, CHUNK)[None, :]
    token = chunk * CHUNK + t
    slot = chunk * H + head
    mask = (head < H) & (token < tokens)
    sum_ptrs = sums_ptr + (slot * SUM_FIELDS * CHUNK + t)

    chunk_decay = tl.load(field_at_end(table_ptr, slot, DECAY), mask=head < H, other=0.0)
    across_by_channel = tl.load(sum_ptrs + PAIRS_ACROSS * CHUNK, mask=head < H, other=0.0)
    across = chunk_decay * tl.sum(across_by_channel, 1, keep_dims=True)
    d_log_decay = across + tl.load(sum_ptrs + PAIRS_WITHIN * CHUNK, mask=mask, other=0.0)
    d_log_decay += tl.cumsum(tl.load(sum_ptrs + PAIRS_FROM_BEFORE * CHUNK, mask=mask, other=0.0), 1, reverse=True)
    d_log_decay += tl.cumsum(tl.load(sum_ptrs + PAIRS_TO_AFTER * CHUNK - 1, mask=mask & (t > 0), other=0.0), 1)

    dt = tl.load(dt_ptr + token * DT_STRIDE + head, mask=mask, other=0.0).to(tl.float32)
    dt += tl.load(dt_bias_ptr + head, mask=head < H, other=0.0).to(tl.float32)
    unclamped_delta = softplus(dt)
    delta = tl.clamp(unclamped_delta, dt_min, dt_max)
    d_delta = tl.load(sum_ptrs + D_DELTA * CHUNK, mask=mask, other=0.0)
    d_delta += d_log_decay * tl.load(A_ptr + head, mask=head < H, other=0.0).to(tl.float32)
    d_dt = tl.where(mask & (delta == unclamped_delta), d_delta * tl.sigmoid(dt), 0.0)
    tl.store(d_dt_ptr + token * H + head, d_dt.to(d_dt_ptr.dtype.element_ty), mask=mask)

    partial_ptrs = partials_ptr + (chunk * 3 * H + head)
    d_skip = tl.load(sum_ptrs + D_SKIP * CHUNK, mask=mask, other=0.0)
    tl.store(partial_ptrs, tl.sum(tl.where(mask, d_log_decay * delta, 0.0), 1, keep_dims=True), mask=head < H)
    tl.store(partial_ptrs + H, tl.sum(d_skip, 1, keep_dims=True), mask=head < H)
    tl.store(partial_ptrs + 2 * H, tl.sum(d_dt, 1, keep_dims=True), mask=head < H)


def backward(
    dy: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, dt_bias: Tensor,
    positions: Tensor, dt_min: float, dt_max: float,
) -> list[Tensor]:  # fmt: skip
    sizes = ScanSizes.of(x, B)
    tokens = len(x)
    table = decay_table(dt, A, dt_bias, positions, dt_min, dt_max, sizes)
    states = pass_states(x, B, table, sizes, backward=False)
    d_states = pass_states(dy, C, table, sizes, backward=True)

    # Where a group has several blocks of heads, each block gives its part of dB and dC, in fp32.
    in_parts = sizes.head_blocks != sizes.G
    dtype = torch.float32 if in_parts else x.dtype
    dB = x.new_empty((tokens, sizes.head_blocks, sizes.N), dtype=dtype)
    dC = x.new_empty((tokens, sizes.head_blocks, sizes.N), dtype=dtype)
    sums = table.new_empty((sizes.chunks, sizes.H, SUM_FIELDS.value, CHUNK.value))
    d_scores = x.new_empty((sizes.chunks, sizes.head_blocks, CHUNK.value, CHUNK.value))

    grid = (sizes.chunks * sizes.head_blocks,)
    strides = [tensor.stride(0) for tensor in (x, B, C, dy)]
    _chunk_scan_d_scores_kernel[grid](
        x, B, C, dy, table, d_scores, sums, tokens, *strides, **sizes.constants(D_SCORES_STAGES)
    )
    _chunk_scan_dc_kernel[grid](
        B, C, dy, table, states, d_states, d_scores, dC, sums, tokens, *strides, **sizes.constants(DC_STAGES)
    )
    del states  # makes room for dx
    dx = x.new_empty(x.shape)
    _chunk_scan_dx_db_kernel[grid](
        x, B, C, D, dy, table, d_states, d_scores, dx, dB, sums, tokens, *strides, **sizes.constants(DX_DB_STAGES)
    )
    if in_parts:
        dB = dB.unflatten(1, (sizes.G, sizes.head_blocks // sizes.G)).sum(2).to(x.dtype)
        dC = dC.unflatten(1, (sizes.G, sizes.head_blocks // sizes.G)).sum(2).to(x.dtype)

    d_dt = dt.new_empty(dt.shape)
    partials = table.new_empty((sizes.chunks, 3, sizes.H))
    _chunk_cumsum_backward_kernel[(sizes.chunks, triton.cdiv(sizes.H, MAX_HEADS_PER_PROGRAM))](
        dt, A, dt_bias, table, sums, d_dt, partials, dt_min, dt_max, tokens,
        DT_STRIDE=dt.stride(0), H=sizes.H, BLOCK_H=MAX_HEADS_PER_PROGRAM,
    )  # fmt: skip
    totals = partials.sum(0)
    dA = totals[0].to(A.dtype, copy=True)
    dD = totals[1].to(D.dtype, copy=True)
    d_dt_bias = totals[2].to(dt_bias.dtype, copy=True)
    return [dx, d_dt, dA, dB, dC, dD, d_dt_bias]

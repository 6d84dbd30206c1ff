# mypy: disable-error-code="no-untyped-def"
"""The scan's backward pass. It finds the states again, so the forward pass keeps only its inputs.

A token writes to the state through x and B, and reads from it through C. The gradient of a token's log decay is
the sum over all pairs of an earlier writer and a reader from that token on. Those pairs are summed as they are:
the shorter way, a difference of two running sums, cancels badly in bf16.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from motley.kernels.mamba.scan_triton import (
    CHUNK,
    FIELDS,
    HEAD_BLOCK,
    KEPT,
    LOG_KEPT,
    STEP,
    WRITTEN,
    ScanSizes,
    carry,
    field,
    load_state,
    load_tile,
    place,
    softplus,
    store_tile,
    table_of_steps,
)

# Sums for each token, laid out like the table of steps. The first four are over pairs: those within the chunk that
# span the token, its own with writers before the chunk, its own with readers after it, and (by channel in place of
# token) those with an end on either side. The last two are the gradients of its step and of D.
WITHIN, FROM_BEFORE, TO_AFTER, ACROSS, D_STEP, D_SKIP, SUMS = (tl.constexpr(index) for index in range(7))

STAGES = {"pairs": 3, "readers": 2, "writers": 2}


@triton.jit
def _sum(sums, cell, FIELD: tl.constexpr):
    return sums + (cell * SUMS + FIELD) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def _square(squares):
    """Pointers to this program's [CHUNK, CHUNK]."""
    t = tl.arange(0, CHUNK)
    return squares + tl.program_id(0).to(tl.int64) * (CHUNK * CHUNK) + (t[:, None] * CHUNK + t[None, :])


@triton.jit(do_not_specialize=["tokens"])
def _pairs(
    x, B, C, dy, table, d_scores, sums, tokens,
    X_ROW: tl.constexpr, B_ROW: tl.constexpr, C_ROW: tl.constexpr, DY_ROW: tl.constexpr,
    H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr,
    TEAM: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Writers and readers of one chunk: the gradient of their scores, summed over a team's heads."""
    chunk, team, group = place(H, G, TEAM)
    t = tl.arange(0, CHUNK)
    b = load_tile(B + group * N, chunk, tokens, B_ROW, N, BN)
    c = load_tile(C + group * N, chunk, tokens, C_ROW, N, BN)
    scores = tl.dot(c, tl.trans(b))  # [reader, writer]
    earlier = (t[:, None] < t[None, :]).to(tl.float32).to(c.dtype)
    total = tl.zeros((CHUNK, CHUNK), tl.float32)
    for member in tl.range(TEAM, num_stages=STAGES):
        head = team * TEAM + member
        cell = chunk * H + head
        value = load_tile(x + head * P, chunk, tokens, X_ROW, P, BP)
        d_out = load_tile(dy + head * P, chunk, tokens, DY_ROW, P, BP)
        step, log_kept = tl.load(field(table, cell, STEP)), tl.load(field(table, cell, LOG_KEPT))
        products = tl.dot(d_out, tl.trans(value))
        tl.store(_sum(sums, cell, D_SKIP), tl.sum(tl.where(t[:, None] == t[None, :], products, 0.0), 1))
        d_pairs = products * tl.exp2(tl.minimum(log_kept[:, None] - log_kept[None, :], 0.0)) * step[None, :]
        total += d_pairs
        spans = tl.dot((d_pairs * scores).to(c.dtype), earlier)  # [reader, token], over the writers before the token
        tl.store(_sum(sums, cell, WITHIN), tl.sum(tl.where(t[:, None] >= t[None, :], spans, 0.0), 0))
    tl.store(_square(d_scores), tl.where(t[:, None] >= t[None, :], total, 0.0).to(c.dtype))


@triton.jit(do_not_specialize=["tokens"])
def _readers(
    B, C, dy, table, states, d_states, d_scores, dC, sums, tokens,
    X_ROW: tl.constexpr, B_ROW: tl.constexpr, C_ROW: tl.constexpr, DY_ROW: tl.constexpr,
    H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr,
    TEAM: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    chunk, team, group = place(H, G, TEAM)
    p = tl.arange(0, BP)
    d_c = tl.dot(tl.load(_square(d_scores)), load_tile(B + group * N, chunk, tokens, B_ROW, N, BN))
    c = load_tile(C + group * N, chunk, tokens, C_ROW, N, BN)
    for member in tl.range(TEAM, num_stages=STAGES):
        head = team * TEAM + member
        cell = chunk * H + head
        d_out = load_tile(dy + head * P, chunk, tokens, DY_ROW, P, BP)
        state, d_state = load_state(states, cell, BP, BN), load_state(d_states, cell, BP, BN)
        kept = tl.load(field(table, cell, KEPT))
        # The diagonal of a matmul, since an elementwise product of two states would crowd the registers.
        across = tl.sum(tl.where(p[:, None] == p[None, :], tl.dot(state, tl.trans(d_state)), 0.0), 1)
        tl.store(_sum(sums, cell, ACROSS), tl.sum(tl.reshape(across, (BP // CHUNK, CHUNK)), 0))
        tl.store(_sum(sums, cell, FROM_BEFORE), tl.sum(tl.dot(c, tl.trans(state)) * d_out, 1) * kept)
        d_c = tl.dot((d_out * kept[:, None]).to(c.dtype), state, d_c)
    store_tile(dC + team * N, d_c, chunk, tokens, H // TEAM * N, N)


@triton.jit(do_not_specialize=["tokens"])
def _writers(
    x, B, C, D, dy, table, d_states, d_scores, dx, dB, sums, tokens,
    X_ROW: tl.constexpr, B_ROW: tl.constexpr, C_ROW: tl.constexpr, DY_ROW: tl.constexpr,
    H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr,
    TEAM: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    chunk, team, group = place(H, G, TEAM)
    t = tl.arange(0, CHUNK)
    b = load_tile(B + group * N, chunk, tokens, B_ROW, N, BN)
    c = load_tile(C + group * N, chunk, tokens, C_ROW, N, BN)
    scores = tl.where(t[:, None] <= t[None, :], tl.dot(b, tl.trans(c)), 0.0).to(b.dtype)  # [writer, reader]
    d_b = tl.dot(tl.trans(tl.load(_square(d_scores))), c)
    for member in tl.range(TEAM, num_stages=STAGES):
        head = team * TEAM + member
        cell = chunk * H + head
        value = load_tile(x + head * P, chunk, tokens, X_ROW, P, BP)
        d_out = load_tile(dy + head * P, chunk, tokens, DY_ROW, P, BP)
        d_state = load_state(d_states, cell, BP, BN)
        step, log_kept = tl.load(field(table, cell, STEP)), tl.load(field(table, cell, LOG_KEPT))
        at_end = tl.load(table + (cell * FIELDS + LOG_KEPT) * CHUNK + (CHUNK - 1))

        d_value = tl.dot(b, tl.trans(d_state)) * tl.exp2(at_end - log_kept)[:, None]  # of x times the step
        tl.store(_sum(sums, cell, TO_AFTER), tl.sum(d_value * value, 1) * step)
        decay = tl.exp2(tl.minimum(log_kept[None, :] - log_kept[:, None], 0.0))
        d_value = tl.dot((scores * decay).to(b.dtype), d_out, d_value)
        tl.store(_sum(sums, cell, D_STEP), tl.sum(d_value * value, 1))
        d_x = d_value * step[:, None] + tl.load(D + head).to(tl.float32) * d_out
        store_tile(dx + head * P, d_x, chunk, tokens, H * P, P)
        d_b = tl.dot((value * tl.load(field(table, cell, WRITTEN))[:, None]).to(b.dtype), d_state, d_b)
    store_tile(dB + team * N, d_b, chunk, tokens, H // TEAM * N, N)


@triton.jit(do_not_specialize=["tokens"])
def _steps_backward(
    dt, A, dt_bias, table, sums, d_dt, by_chunk, low, high, tokens, DT: tl.constexpr, H: tl.constexpr, BH: tl.constexpr
):
    chunk, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BH + tl.arange(0, BH)[:, None]
    t = tl.arange(0, CHUNK)[None, :]
    token, cell = chunk * CHUNK + t, chunk * H + head
    inside = (head < H) & (token < tokens)
    sums += cell * SUMS * CHUNK + t
    kept = tl.load(table + (cell * FIELDS + KEPT) * CHUNK + (CHUNK - 1), mask=head < H, other=0.0)
    across = kept * tl.sum(tl.load(sums + ACROSS * CHUNK, mask=head < H, other=0.0), 1, keep_dims=True)
    d_log_decay = across + tl.load(sums + WITHIN * CHUNK, mask=inside, other=0.0)
    d_log_decay += tl.cumsum(tl.load(sums + FROM_BEFORE * CHUNK, mask=inside, other=0.0), 1, reverse=True)
    d_log_decay += tl.cumsum(tl.load(sums + TO_AFTER * CHUNK - 1, mask=inside & (t > 0), other=0.0), 1)

    z = tl.load(dt + token * DT + head, mask=inside, other=0.0).to(tl.float32)
    z += tl.load(dt_bias + head, mask=head < H, other=0.0).to(tl.float32)
    free = softplus(z)
    step = tl.clamp(free, low, high)
    d_step = tl.load(sums + D_STEP * CHUNK, mask=inside, other=0.0)
    d_step += d_log_decay * tl.load(A + head, mask=head < H, other=0.0).to(tl.float32)
    d_z = tl.where(inside & (step == free), d_step * tl.sigmoid(z), 0.0)
    tl.store(d_dt + token * H + head, d_z.to(d_dt.dtype.element_ty), mask=inside)

    by_chunk += chunk * 3 * H + head
    d_skip = tl.load(sums + D_SKIP * CHUNK, mask=inside, other=0.0)
    tl.store(by_chunk, tl.sum(tl.where(inside, d_log_decay * step, 0.0), 1, keep_dims=True), mask=head < H)
    tl.store(by_chunk + H, tl.sum(d_skip, 1, keep_dims=True), mask=head < H)
    tl.store(by_chunk + 2 * H, tl.sum(d_z, 1, keep_dims=True), mask=head < H)


def backward(
    dy: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, dt_bias: Tensor,
    positions: Tensor, low: float, high: float,
) -> list[Tensor]:  # fmt: skip
    sizes, tokens = ScanSizes.of(x, B), len(x)
    chunks, H, G, teams = sizes.chunks, sizes.H, sizes.G, sizes.H // sizes.TEAM
    table = table_of_steps(dt, A, dt_bias, positions, low, high, sizes)
    states, d_states = carry(x, B, table, sizes, backward=False), carry(dy, C, table, sizes, backward=True)

    # Where a group has several teams, each gives its share of dB and dC.
    dB, dC = (x.new_empty((tokens, teams, sizes.N), dtype=x.dtype if teams == G else torch.float32) for _ in "BC")
    sums = table.new_empty((chunks, H, SUMS.value, CHUNK.value))
    d_scores = x.new_empty((chunks, teams, CHUNK.value, CHUNK.value))
    grid, shape = (chunks * teams,), (tokens, *(rows.stride(0) for rows in (x, B, C, dy)), *sizes[1:])
    _pairs[grid](x, B, C, dy, table, d_scores, sums, *shape, sizes.stages(STAGES["pairs"]))
    _readers[grid](B, C, dy, table, states, d_states, d_scores, dC, sums, *shape, sizes.stages(STAGES["readers"]))
    del states  # makes room for dx
    dx = x.new_empty(x.shape)
    _writers[grid](x, B, C, D, dy, table, d_states, d_scores, dx, dB, sums, *shape, sizes.stages(STAGES["writers"]))
    if teams != G:
        dB, dC = (shares.unflatten(1, (G, teams // G)).sum(2).to(x.dtype) for shares in (dB, dC))

    d_dt, by_chunk = dt.new_empty(dt.shape), table.new_empty((chunks, 3, H))
    _steps_backward[(chunks, -(-H // HEAD_BLOCK))](
        dt, A, dt_bias, table, sums, d_dt, by_chunk, low, high, tokens, dt.stride(0), H, HEAD_BLOCK
    )
    dA, dD, d_bias = (total.to(of.dtype, copy=True) for total, of in zip(by_chunk.sum(0), (A, D, dt_bias), strict=True))
    return [dx, d_dt, dA, dB, dC, dD, d_bias]

# mypy: disable-error-code="no-untyped-def"
"""The scan's forward pass. Only the states at the chunks' edges are found in sequence; the rest is matmuls.

Chunks ignore documents: a document's first token has a decay of exactly zero, so no other kernel needs to know.
Sizes: H heads of P channels, G groups, a state of N. BP and BN are P and N padded to whole blocks.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK = tl.constexpr(64)
LOG2_E = tl.constexpr(1.4426950408889634)
# 2 to this power is zero in fp32. As a floor it also keeps running sums small enough to subtract.
FORGET = tl.constexpr(-160.0)

# The table of steps is [chunks, H, FIELDS, CHUNK]. Its fields are the step, log2 of the decay since the
# chunk's start, that decay itself, and the step times the decay until the chunk's end.
STEP, LOG_KEPT, KEPT, WRITTEN, FIELDS = (tl.constexpr(index) for index in range(5))

HEAD_BLOCK = 16  # heads of one program, at most
CARRY: dict[str, Any] = {"SLICE": 64, "STAGES": 4, "num_warps": 4}
OUTPUT_STAGES = 3


class ScanSizes(NamedTuple):
    chunks: int
    H: int
    P: int
    G: int
    N: int
    BP: int
    BN: int
    TEAM: int  # heads that one program takes in turn, all of one group

    @staticmethod
    def of(x: Tensor, B: Tensor) -> "ScanSizes":
        (tokens, H, P), (_, G, N) = x.shape, B.shape
        BP, BN = (max(1 << (size - 1).bit_length(), 64) for size in (P, N))
        team = max(count for count in range(1, HEAD_BLOCK + 1) if H // G % count == 0)
        return ScanSizes(-(-tokens // CHUNK.value), H, P, G, N, BP, BN, team)

    def stages(self, wanted: int) -> int:
        """The depth of a pipeline that fits in shared memory."""
        return wanted if self.BP * self.BN <= 64 * 128 else 1


@triton.jit
def tile(rows, chunk, tokens, ROW: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Pointers to [CHUNK, BLOCK] of rows that lie ROW apart, and their mask. `chunk` has 64 bits."""
    t, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, BLOCK)[None, :]
    mask = t < (tokens - chunk * CHUNK).to(tl.int32)
    if WIDTH < BLOCK:
        mask = mask & (column < WIDTH)
    return rows + chunk * CHUNK * ROW + (t * ROW + column), mask


@triton.jit
def load_tile(rows, chunk, tokens, ROW: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    pointers, mask = tile(rows, chunk, tokens, ROW, WIDTH, BLOCK)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_tile(rows, values, chunk, tokens, ROW: tl.constexpr, WIDTH: tl.constexpr):
    pointers, mask = tile(rows, chunk, tokens, ROW, WIDTH, values.shape[1])
    tl.store(pointers, values.to(rows.dtype.element_ty), mask=mask)


@triton.jit
def load_state(states, cell, BP: tl.constexpr, BN: tl.constexpr):
    """`cell` is chunk × H + head, here and elsewhere."""
    return tl.load(states + cell * (BP * BN) + (tl.arange(0, BP)[:, None] * BN + tl.arange(0, BN)[None, :]))


@triton.jit
def field(table, cell, FIELD: tl.constexpr):
    return table + (cell * FIELDS + FIELD) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def place(H: tl.constexpr, G: tl.constexpr, TEAM: tl.constexpr):
    """This program's chunk, its team of heads, and their group."""
    team = tl.program_id(0) % (H // TEAM)
    return (tl.program_id(0) // (H // TEAM)).to(tl.int64), team, team * TEAM // (H // G)


@triton.jit
def softplus(z):
    small = tl.exp(-tl.abs(z))  # 1 + small would round a tiny step away
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(z, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["tokens"])
def _steps(dt, A, dt_bias, positions, table, low, high, tokens, DT: tl.constexpr, H: tl.constexpr, BH: tl.constexpr):
    chunk, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BH + tl.arange(0, BH)[:, None]
    t = tl.arange(0, CHUNK)[None, :]
    token = chunk * CHUNK + t
    inside = (head < H) & (token < tokens)
    raw = tl.load(dt + token * DT + head, mask=inside, other=0.0).to(tl.float32)
    step = softplus(raw + tl.load(dt_bias + head, mask=head < H, other=0.0).to(tl.float32))
    step = tl.where(inside, tl.clamp(step, low, high, propagate_nan=tl.PropagateNan.ALL), 0.0)
    rate = tl.load(A + head, mask=head < H, other=0.0).to(tl.float32) * LOG2_E
    first = tl.load(positions + token, mask=token < tokens, other=1) == 0
    log_kept = tl.cumsum(tl.where(first, FORGET, tl.maximum(step * rate, FORGET)), 1)
    at_end = tl.sum(tl.where(t == CHUNK - 1, log_kept, 0.0), 1, keep_dims=True)
    table += (chunk * H + head) * FIELDS * CHUNK + t
    tl.store(table + STEP * CHUNK, step, mask=head < H)
    tl.store(table + LOG_KEPT * CHUNK, log_kept, mask=head < H)
    tl.store(table + KEPT * CHUNK, tl.exp2(log_kept), mask=head < H)
    tl.store(table + WRITTEN * CHUNK, step * tl.exp2(at_end - log_kept), mask=head < H)


@triton.jit(do_not_specialize=["tokens"])
def _carry(
    values, keys, table, states, tokens, VALUES: tl.constexpr, KEYS: tl.constexpr, BACKWARD: tl.constexpr,
    H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr,
    SLICE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One program takes 64 channels and SLICE columns of one head's state through all chunks."""
    head, t = tl.program_id(2), tl.arange(0, CHUNK)
    n, p = tl.program_id(0) * SLICE + tl.arange(0, SLICE), tl.program_id(1) * 64 + tl.arange(0, 64)
    values += head * P + (p[:, None] + t[None, :] * VALUES)
    keys += head // (H // G) * N + (t[:, None] * KEYS + n[None, :])
    states += p[:, None] * BN + n[None, :]
    state, chunks = tl.zeros((64, SLICE), tl.float32), tl.cdiv(tokens, CHUNK)
    for turn in tl.range(chunks, num_stages=STAGES):
        index = chunks - 1 - turn if BACKWARD else turn
        chunk, inside = tl.cast(index, tl.int64), t < tokens - index * CHUNK
        cell = chunk * H + head
        value = tl.load(values + chunk * CHUNK * VALUES, mask=inside[None, :] & (p[:, None] < P), other=0.0)
        key = tl.load(keys + chunk * CHUNK * KEYS, mask=inside[:, None] & (n[None, :] < N), other=0.0)
        weight = tl.load(field(table, cell, KEPT if BACKWARD else WRITTEN))
        kept = tl.load(table + (cell * FIELDS + KEPT) * CHUNK + (CHUNK - 1))
        tl.store(states + cell * (BP * BN), state.to(key.dtype))
        state = tl.dot((value * weight[None, :]).to(key.dtype), key, state * kept)


@triton.jit(do_not_specialize=["tokens"])
def _output(
    x, B, C, D, table, states, y, tokens, X_ROW: tl.constexpr, B_ROW: tl.constexpr, C_ROW: tl.constexpr,
    H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr,
    TEAM: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    chunk, team, group = place(H, G, TEAM)
    t = tl.arange(0, CHUNK)
    b = load_tile(B + group * N, chunk, tokens, B_ROW, N, BN)
    c = load_tile(C + group * N, chunk, tokens, C_ROW, N, BN)
    scores = tl.where(t[:, None] >= t[None, :], tl.dot(c, tl.trans(b)), 0.0)  # [reader, writer]
    for member in tl.range(TEAM, num_stages=STAGES):
        head = team * TEAM + member
        cell = chunk * H + head
        value = load_tile(x + head * P, chunk, tokens, X_ROW, P, BP)
        step, log_kept = tl.load(field(table, cell, STEP)), tl.load(field(table, cell, LOG_KEPT))
        out = tl.dot(c, tl.trans(load_state(states, cell, BP, BN))) * tl.exp2(log_kept)[:, None]
        decay = tl.exp2(tl.minimum(log_kept[:, None] - log_kept[None, :], 0.0))
        out = tl.dot((scores * decay * step[None, :]).to(value.dtype), value, out)
        store_tile(y + head * P, out + tl.load(D + head).to(tl.float32) * value, chunk, tokens, H * P, P)


def table_of_steps(
    dt: Tensor, A: Tensor, dt_bias: Tensor, positions: Tensor, low: float, high: float, sizes: ScanSizes
) -> Tensor:
    table = dt.new_empty((sizes.chunks, sizes.H, FIELDS.value, CHUNK.value), dtype=torch.float32)
    grid = (sizes.chunks, -(-sizes.H // HEAD_BLOCK))
    _steps[grid](dt, A, dt_bias, positions, table, low, high, len(dt), dt.stride(0), sizes.H, HEAD_BLOCK)
    return table


def carry(values: Tensor, keys: Tensor, table: Tensor, sizes: ScanSizes, backward: bool) -> Tensor:
    """[chunks, H, BP, BN]. From x and B, the state that enters each chunk.

    Backward, from dy and C, the gradient of the state that leaves it.
    """
    chunks, H, P, G, N, BP, BN, _ = sizes
    states, rows = values.new_empty((chunks, H, BP, BN)), (values.stride(0), keys.stride(0))
    grid = (BN // CARRY["SLICE"], BP // 64, H)
    _carry[grid](values, keys, table, states, len(values), *rows, backward, H, P, G, N, BP, BN, **CARRY)
    return states


def forward(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, dt_bias: Tensor,
    positions: Tensor, low: float, high: float,
) -> Tensor:  # fmt: skip
    sizes = ScanSizes.of(x, B)
    table = table_of_steps(dt, A, dt_bias, positions, low, high, sizes)
    states, y = carry(x, B, table, sizes, backward=False), x.new_empty(x.shape)
    rows, grid = (x.stride(0), B.stride(0), C.stride(0)), (sizes.chunks * sizes.H // sizes.TEAM,)
    _output[grid](x, B, C, D, table, states, y, len(x), *rows, *sizes[1:], sizes.stages(OUTPUT_STAGES))
    return y

# mypy: disable-error-code="no-untyped-def"
"""The scan's forward pass, in three kernels that are named after their counterparts in mamba-ssm.

`chunk_cumsum` computes each token's decays within its chunk. `state_passing` computes the state that enters each chunk,
which is the only sequential work. `chunk_scan` computes the outputs from those by matmuls.

Chunks ignore documents: a document's first token has a decay of exactly zero, so no other kernel needs to know of them.
Sizes are those of the Mamba-2 paper: H heads of P channels, G groups, and a state of N. BLOCK_P and BLOCK_N are P and N
padded to powers of 2. A `slot` is `chunk × H + head`, the index of one head's data for one chunk.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK = tl.constexpr(64)
LOG2_E = tl.constexpr(math.log2(math.e))
# 2 to this power is zero in fp32. As each token's floor, it also keeps running sums small enough to subtract.
MIN_LOG_DECAY = tl.constexpr(-160.0)

# The table of decays is [chunks, H, TABLE_FIELDS, CHUNK], with these fields for each token.
DELTA = tl.constexpr(0)  # the step size: dt after its bias, softplus and clamp
LOG_DECAY = tl.constexpr(1)  # log2 of the decay since the chunk's start
DECAY = tl.constexpr(2)  # that decay itself
DELTA_TO_END = tl.constexpr(3)  # the step size times the decay until the chunk's end
TABLE_FIELDS = tl.constexpr(4)

MAX_HEADS_PER_PROGRAM = 16
STATE_PASSING_CONFIG: dict[str, Any] = {"TILE_P": 64, "TILE_N": 64, "STAGES": 4, "num_warps": 4}
CHUNK_SCAN_STAGES = 3
MAX_PIPELINED_STATE = 64 * 128  # elements: several stages of a larger state would overfill shared memory


class ScanSizes(NamedTuple):
    chunks: int
    H: int
    P: int
    G: int
    N: int
    BLOCK_P: int
    BLOCK_N: int
    HEADS_PER_PROGRAM: int  # a block of heads that one program takes in turn, all of one group

    @staticmethod
    def of(x: Tensor, B: Tensor) -> "ScanSizes":
        tokens, H, P = x.shape
        _, G, N = B.shape
        heads_per_group = H // G
        return ScanSizes(
            chunks=triton.cdiv(tokens, CHUNK.value),
            H=H,
            P=P,
            G=G,
            N=N,
            BLOCK_P=max(triton.next_power_of_2(P), 64),
            BLOCK_N=max(triton.next_power_of_2(N), 64),
            HEADS_PER_PROGRAM=max(n for n in range(1, MAX_HEADS_PER_PROGRAM + 1) if heads_per_group % n == 0),
        )

    @property
    def head_blocks(self) -> int:
        return self.H // self.HEADS_PER_PROGRAM

    def constants(self, stages: int) -> dict[str, int]:
        """The compile-time arguments of a kernel that takes a chunk and a block of heads, with at most `stages`."""
        constants = self._asdict()
        del constants["chunks"]
        constants["STAGES"] = stages if self.BLOCK_P * self.BLOCK_N <= MAX_PIPELINED_STATE else 1
        return constants


@triton.jit
def _chunk_pointers(ptr, chunk, tokens, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Returns pointers to a chunk's [CHUNK, BLOCK] in rows of WIDTH that lie STRIDE apart, and their mask.

    `chunk` is an int64.
    """
    t = tl.arange(0, CHUNK)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = t < (tokens - chunk * CHUNK).to(tl.int32)
    if WIDTH < BLOCK:
        mask = mask & (column < WIDTH)
    return ptr + chunk * CHUNK * STRIDE + (t * STRIDE + column), mask


@triton.jit
def load_chunk(ptr, chunk, tokens, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    ptrs, mask = _chunk_pointers(ptr, chunk, tokens, STRIDE, WIDTH, BLOCK)
    return tl.load(ptrs, mask=mask, other=0.0)


@triton.jit
def store_chunk(ptr, values, chunk, tokens, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    ptrs, mask = _chunk_pointers(ptr, chunk, tokens, STRIDE, WIDTH, values.shape[1])
    tl.store(ptrs, values.to(ptr.dtype.element_ty), mask=mask)


@triton.jit
def load_state(states_ptr, slot, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr):
    state_ptr = states_ptr + slot * (BLOCK_P * BLOCK_N)
    return tl.load(state_ptr + (tl.arange(0, BLOCK_P)[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]))


@triton.jit
def load_field(table_ptr, slot, FIELD: tl.constexpr):
    """Loads one field of the table of decays, for all tokens of a chunk."""
    return tl.load(table_ptr + (slot * TABLE_FIELDS + FIELD) * CHUNK + tl.arange(0, CHUNK))


@triton.jit
def field_at_end(table_ptr, slot, FIELD: tl.constexpr):
    """Points at one field of the table of decays, for a chunk's last token."""
    return table_ptr + (slot * TABLE_FIELDS + FIELD) * CHUNK + (CHUNK - 1)


@triton.jit
def this_programs_block(H: tl.constexpr, G: tl.constexpr, HEADS_PER_PROGRAM: tl.constexpr):
    """Returns the chunk, the index of the block of heads, and the group of those heads."""
    head_blocks: tl.constexpr = H // HEADS_PER_PROGRAM
    head_block = tl.program_id(0) % head_blocks
    chunk = (tl.program_id(0) // head_blocks).to(tl.int64)
    group = head_block * HEADS_PER_PROGRAM // (H // G)
    return chunk, head_block, group


@triton.jit
def softplus(z):
    """Where `small` is tiny, `log(1 + small)` would round it away, so its Taylor series is used."""
    small = tl.exp(-tl.abs(z))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(z, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["tokens"])
def _chunk_cumsum_kernel(
    dt_ptr, A_ptr, dt_bias_ptr, positions_ptr, table_ptr, dt_min, dt_max, tokens,
    DT_STRIDE: tl.constexpr, H: tl.constexpr, BLOCK_H: tl.constexpr,
):  # fmt: skip
    chunk = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    t = tl.arange(0, CHUNK)[None, :]
    token = chunk * CHUNK + t
    mask = (head < H) & (token < tokens)

    dt = tl.load(dt_ptr + token * DT_STRIDE + head, mask=mask, other=0.0).to(tl.float32)
    dt += tl.load(dt_bias_ptr + head, mask=head < H, other=0.0).to(tl.float32)
    delta = tl.where(mask, tl.clamp(softplus(dt), dt_min, dt_max, propagate_nan=tl.PropagateNan.ALL), 0.0)
    A_log2 = tl.load(A_ptr + head, mask=head < H, other=0.0).to(tl.float32) * LOG2_E
    starts_document = tl.load(positions_ptr + token, mask=token < tokens, other=1) == 0
    terms = tl.where(starts_document, MIN_LOG_DECAY, tl.maximum(delta * A_log2, MIN_LOG_DECAY))
    log_decay = tl.cumsum(terms, 1)
    log_decay_at_end = tl.sum(tl.where(t == CHUNK - 1, log_decay, 0.0), 1, keep_dims=True)

    table_ptrs = table_ptr + ((chunk * H + head) * TABLE_FIELDS * CHUNK + t)
    tl.store(table_ptrs + DELTA * CHUNK, delta, mask=head < H)
    tl.store(table_ptrs + LOG_DECAY * CHUNK, log_decay, mask=head < H)
    tl.store(table_ptrs + DECAY * CHUNK, tl.exp2(log_decay), mask=head < H)
    tl.store(table_ptrs + DELTA_TO_END * CHUNK, delta * tl.exp2(log_decay_at_end - log_decay), mask=head < H)


@triton.jit(do_not_specialize=["tokens"])
def _state_passing_kernel(
    values_ptr, keys_ptr, table_ptr, states_ptr, tokens,
    VALUES_STRIDE: tl.constexpr, KEYS_STRIDE: tl.constexpr, BACKWARD: tl.constexpr,
    H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr,
    TILE_P: tl.constexpr, TILE_N: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One program carries a [TILE_P, TILE_N] tile of one head's state through all chunks."""
    head = tl.program_id(2)
    t = tl.arange(0, CHUNK)
    n = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)
    p = tl.program_id(1) * TILE_P + tl.arange(0, TILE_P)
    value_ptrs = values_ptr + (head * P + (p[:, None] + t[None, :] * VALUES_STRIDE))  # [TILE_P, CHUNK]
    key_ptrs = keys_ptr + (head // (H // G) * N + (t[:, None] * KEYS_STRIDE + n[None, :]))  # [CHUNK, TILE_N]
    state_ptrs = states_ptr + (p[:, None] * BLOCK_N + n[None, :])

    state = tl.zeros((TILE_P, TILE_N), tl.float32)
    chunks = tl.cdiv(tokens, CHUNK)
    for step in tl.range(chunks, num_stages=STAGES):
        chunk_int32 = chunks - 1 - step if BACKWARD else step
        chunk = tl.cast(chunk_int32, tl.int64)
        mask_t = t < tokens - chunk_int32 * CHUNK
        slot = chunk * H + head
        values = tl.load(value_ptrs + chunk * CHUNK * VALUES_STRIDE, mask=mask_t[None, :] & (p[:, None] < P), other=0.0)
        keys = tl.load(key_ptrs + chunk * CHUNK * KEYS_STRIDE, mask=mask_t[:, None] & (n[None, :] < N), other=0.0)
        token_weights = load_field(table_ptr, slot, DECAY if BACKWARD else DELTA_TO_END)
        chunk_decay = tl.load(field_at_end(table_ptr, slot, DECAY))
        tl.store(state_ptrs + slot * (BLOCK_P * BLOCK_N), state.to(keys.dtype))
        state = tl.dot((values * token_weights[None, :]).to(keys.dtype), keys, state * chunk_decay)


@triton.jit(do_not_specialize=["tokens"])
def _chunk_scan_kernel(
    x_ptr, B_ptr, C_ptr, D_ptr, table_ptr, states_ptr, y_ptr, tokens,
    X_STRIDE: tl.constexpr, B_STRIDE: tl.constexpr, C_STRIDE: tl.constexpr,
    H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    chunk, head_block, group = this_programs_block(H, G, HEADS_PER_PROGRAM)
    t = tl.arange(0, CHUNK)
    B = load_chunk(B_ptr + group * N, chunk, tokens, B_STRIDE, N, BLOCK_N)
    C = load_chunk(C_ptr + group * N, chunk, tokens, C_STRIDE, N, BLOCK_N)
    scores = tl.where(t[:, None] >= t[None, :], tl.dot(C, tl.trans(B)), 0.0)  # [target token, source token]
    for index in tl.range(HEADS_PER_PROGRAM, num_stages=STAGES):
        head = head_block * HEADS_PER_PROGRAM + index
        slot = chunk * H + head
        x = load_chunk(x_ptr + head * P, chunk, tokens, X_STRIDE, P, BLOCK_P)
        delta = load_field(table_ptr, slot, DELTA)
        log_decay = load_field(table_ptr, slot, LOG_DECAY)
        state = load_state(states_ptr, slot, BLOCK_P, BLOCK_N)

        y = tl.dot(C, tl.trans(state)) * tl.exp2(log_decay)[:, None]  # from earlier chunks
        pair_decay = tl.exp2(tl.minimum(log_decay[:, None] - log_decay[None, :], 0.0))
        y = tl.dot((scores * pair_decay * delta[None, :]).to(x.dtype), x, y)  # and from this one
        store_chunk(y_ptr + head * P, y + tl.load(D_ptr + head).to(tl.float32) * x, chunk, tokens, H * P, P)


def decay_table(
    dt: Tensor, A: Tensor, dt_bias: Tensor, positions: Tensor, dt_min: float, dt_max: float, sizes: ScanSizes
) -> Tensor:
    table = dt.new_empty((sizes.chunks, sizes.H, TABLE_FIELDS.value, CHUNK.value), dtype=torch.float32)
    _chunk_cumsum_kernel[(sizes.chunks, triton.cdiv(sizes.H, MAX_HEADS_PER_PROGRAM))](
        dt, A, dt_bias, positions, table, dt_min, dt_max, len(dt),
        DT_STRIDE=dt.stride(0), H=sizes.H, BLOCK_H=MAX_HEADS_PER_PROGRAM,
    )  # fmt: skip
    return table


def pass_states(values: Tensor, keys: Tensor, table: Tensor, sizes: ScanSizes, backward: bool) -> Tensor:
    """Returns [chunks, H, BLOCK_P, BLOCK_N].

    Forward, with x and B as values and keys, that is the state that enters each chunk. Backward, with dy and C, it is
    the gradient of the state that leaves each chunk.
    """
    states = values.new_empty((sizes.chunks, sizes.H, sizes.BLOCK_P, sizes.BLOCK_N))
    grid = (sizes.BLOCK_N // STATE_PASSING_CONFIG["TILE_N"], sizes.BLOCK_P // STATE_PASSING_CONFIG["TILE_P"], sizes.H)
    _state_passing_kernel[grid](
        values, keys, table, states, len(values),
        VALUES_STRIDE=values.stride(0), KEYS_STRIDE=keys.stride(0), BACKWARD=backward,
        H=sizes.H, P=sizes.P, G=sizes.G, N=sizes.N, BLOCK_P=sizes.BLOCK_P, BLOCK_N=sizes.BLOCK_N,
        **STATE_PASSING_CONFIG,
    )  # fmt: skip
    return states


def forward(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, dt_bias: Tensor,
    positions: Tensor, dt_min: float, dt_max: float,
) -> Tensor:  # fmt: skip
    sizes = ScanSizes.of(x, B)
    table = decay_table(dt, A, dt_bias, positions, dt_min, dt_max, sizes)
    states = pass_states(x, B, table, sizes, backward=False)
    y = x.new_empty(x.shape)
    _chunk_scan_kernel[(sizes.chunks * sizes.head_blocks,)](
        x, B, C, D, table, states, y, len(x),
        X_STRIDE=x.stride(0), B_STRIDE=B.stride(0), C_STRIDE=C.stride(0), **sizes.constants(CHUNK_SCAN_STAGES),
    )  # fmt: skip
    return y

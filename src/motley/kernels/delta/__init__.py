"""The gated delta rule of Yang, Kautz and Hatamizadeh (2024), restarting at each document of a pack.

A head's state is a matrix from keys to values. At each token it decays, and is corrected towards that token's value:

    state = decay × state
    state = state + beta × k ⊗ (v − k @ state)
    y = q @ state / √key_dim

Queries and keys are normalised first. `q` and `k` are [tokens, key heads, key_dim], and several of the heads of `v`,
[tokens, heads, value_dim], may share a key head. `log_decay` and `beta` are [tokens, heads].
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from motley.kernels.delta.constants import NORM_EPS, TRITON_FACTORS, TRITON_HEAD_DIM
from motley.kernels.documents import TILE_TOKENS, Documents
from motley.kernels.mamba.common import at_least_fp32, positions_in_documents
from motley.kernels.triton_operator import bf16_on_cuda, nondifferentiable_operator

CHUNK = TILE_TOKENS


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Documents) -> Tensor:
    if bf16_on_cuda(q, k, v) and k.shape[2] == v.shape[2] == TRITON_HEAD_DIM:
        return _InTriton.apply(q, k, v, log_decay, beta, documents.tiles, documents.first_tiles)
    return _in_pytorch(q, k, v, log_decay, beta, documents)


@torch.compiler.disable
def _in_pytorch(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Documents) -> Tensor:
    """Only the inputs are kept for the backward pass."""
    is_first = positions_in_documents(documents.starts, len(q)) == 0
    log_decay = log_decay.masked_fill(is_first[:, None], -math.inf)  # a decay of 0 starts a document
    y, _ = checkpoint(chunked_delta_rule, q, k, v, log_decay, beta, use_reentrant=False, preserve_rng_state=False)
    return y


def chunked_delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and the last state as [heads, key_dim, value_dim]. Memory is linear in the tokens."""
    tokens, dtype = len(v), v.dtype
    q, k = _for_each_head(q, k, heads=v.shape[1])
    q, k, v, log_decay, beta = map(_in_chunks, (q, k, v, log_decay[..., None], beta[..., None]))

    # Each span of decays is summed by itself: a difference of running sums would lose small terms after a huge one.
    is_after_source = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=v.device).tril(-1)
    decay = torch.where(is_after_source, log_decay, 0).cumsum(-2).exp()  # [chunks, heads, target, source]
    decay_from_start = log_decay.cumsum(-2).exp()
    decay_to_end = decay[..., -1, :, None]

    # A token's correction depends on the earlier ones in its chunk, so those of a chunk solve a triangular system.
    # They are `from_values - from_state @ state`, for the state that enters the chunk.
    system = beta * (k @ k.mT) * decay
    known = beta * torch.cat([v, k * decay_from_start], dim=-1)
    solved = torch.linalg.solve_triangular(system, known, upper=False, unitriangular=True)
    from_values, from_state = solved.split([v.shape[-1], k.shape[-1]], dim=-1)

    state = v.new_zeros((v.shape[1], k.shape[-1], v.shape[-1]))
    states, corrections = [], []
    by_chunk = zip(from_values, from_state, (k * decay_to_end).mT, decay_from_start[..., -1:, :], strict=True)
    for chunk_from_values, chunk_from_state, keys_at_end, chunk_decay in by_chunk:
        states.append(state)
        corrections.append(chunk_from_values - chunk_from_state @ state)
        state = chunk_decay * state + keys_at_end @ corrections[-1]

    y = (q * decay_from_start) @ torch.stack(states) + ((q @ k.mT) * decay).tril() @ torch.stack(corrections)
    return y.transpose(1, 2).flatten(0, 1)[:tokens].to(dtype), state


def delta_rule_step(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor
) -> tuple[Tensor, Tensor]:
    """One more token for each of the `states`, [tokens, heads, key_dim, value_dim]. Also returns the new states."""
    q, k = _for_each_head(q, k, heads=v.shape[1])
    states = states * log_decay.exp()[..., None, None]
    correction = beta[..., None] * (v - torch.einsum("thk,thkv->thv", k, states))
    states = states + k[..., None] * correction[:, :, None]
    return torch.einsum("thk,thkv->thv", q, states).to(v.dtype), states


def _for_each_head(q: Tensor, k: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Normalised, and `q` scaled."""
    q, k = (_normalised(at_least_fp32(x)).repeat_interleave(heads // x.shape[1], dim=1) for x in (q, k))
    return q / math.sqrt(q.shape[-1]), k


def _normalised(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + NORM_EPS)


def _in_chunks(rows: Tensor) -> Tensor:
    """From [tokens, heads, channels] to [chunks, heads, CHUNK, channels]. Rows of zeros leave the state as it is."""
    padded = F.pad(at_least_fp32(rows), (0, 0, 0, 0, 0, -len(rows) % CHUNK))
    return padded.unflatten(0, (-1, CHUNK)).transpose(1, 2)


@torch.compiler.allow_in_graph
class _InTriton(torch.autograd.Function):
    """It keeps two small matrices for each chunk, as much as `v` in all. The backward pass computes the states anew."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, tiles: Tensor, first_tiles: Tensor
    ) -> Tensor:
        y, *chunks = _delta_rule(q, k, v, log_decay, beta, tiles, first_tiles)
        ctx.save_for_backward(q, k, v, *chunks, tiles, first_tiles)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *_delta_rule_backward(dy, *ctx.saved_tensors), None, None


def _empty_results(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, tiles: Tensor, first_tiles: Tensor
) -> list[Tensor]:
    """The result, and what `chunks_triton.Chunks` holds."""
    chunks = tiles.shape[0], v.shape[1]
    inverses = v.new_empty((*chunks, CHUNK, CHUNK))
    scores = v.new_empty((*chunks, CHUNK, CHUNK))
    factors = v.new_empty((*chunks, TRITON_FACTORS, CHUNK), dtype=torch.float32)
    return [v.new_empty(v.shape), inverses, scores, factors]


@nondifferentiable_operator(_empty_results)
def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, tiles: Tensor, first_tiles: Tensor
) -> list[Tensor]:
    from motley.kernels.delta import chunks_triton, walks_triton

    q, k, v, log_decay, beta = (x.contiguous() for x in (q, k, v, log_decay, beta))
    y, *kept = _empty_results(q, k, v, log_decay, beta, tiles, first_tiles)
    chunks = chunks_triton.Chunks(*kept)
    chunks_triton.prepare(q, k, log_decay, beta, tiles, chunks)
    walks_triton.forward(q, k, v, chunks, y, tiles, first_tiles)
    return [y, *chunks]


def _fake_gradients(dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> list[Tensor]:
    by_token = [v.new_empty(v.shape[:2], dtype=torch.float32) for _ in range(2)]
    return [q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), *by_token]


@nondifferentiable_operator(_fake_gradients)
def _delta_rule_backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, inverses: Tensor, scores: Tensor, factors: Tensor,
    tiles: Tensor, first_tiles: Tensor,
) -> list[Tensor]:  # fmt: skip
    from motley.kernels.delta import chunks_triton, gradients_triton, walks_triton

    dy, q, k, v = (x.contiguous() for x in (dy, q, k, v))
    chunks = chunks_triton.Chunks(inverses, scores, factors)
    states, errors, dv, d_states = walks_triton.backward(dy, q, k, v, chunks, tiles, first_tiles)
    dq, dk, d_log_decay, d_beta = gradients_triton.gradients(dy, dv, q, k, states, d_states, errors, factors, tiles)
    return [dq, dk, dv, d_log_decay, d_beta]

"""The gated delta rule of Yang, Kautz and Hatamizadeh (2024), restarting at each document of a pack.

A head's state is a matrix from keys to values. At each token it decays, and is corrected towards that token's value:

    state = decay × state
    state = state + beta × k ⊗ (v − k @ state)
    y = q @ state / √key_dim

Queries and keys are normalised first. `q` and `k` are [tokens, key heads, key_dim], and several of the heads of `v`,
[tokens, heads, value_dim], may share a key head. `log_decay` and `beta` are [tokens, heads].
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from motley.kernels.documents import Documents
from motley.kernels.mamba.common import at_least_fp32, positions_in_documents

CHUNK = 64  # tokens
NORM_EPS = 1e-6


@torch.compiler.disable
def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Documents) -> Tensor:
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

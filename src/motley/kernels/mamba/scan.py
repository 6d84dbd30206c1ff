"""Mamba-2's selective scan within each document of a pack, by the chunked algorithm of its paper (SSD)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.kernels.documents import Documents
from motley.kernels.mamba.common import at_least_fp32, positions_in_documents
from motley.kernels.triton_operator import bf16_on_cuda, differentiable_operator

CHUNK = 32  # tokens in a chunk of the PyTorch version


def scan(
    x: Tensor,  # [tokens, heads, head_dim]
    dt: Tensor,  # [tokens, heads]
    A: Tensor,  # [heads], negative
    B: Tensor,  # [tokens, groups, state_size]
    C: Tensor,  # [tokens, groups, state_size]
    D: Tensor,  # [heads]
    dt_bias: Tensor,  # [heads]
    documents: Documents,
    dt_limit: tuple[float, float] = (0.0, math.inf),
) -> Tensor:
    """With delta = clamp(softplus(dt + dt_bias), *dt_limit): h = exp(A delta) h + delta B x, and y = C h + D x.

    The state h is zero at each document's start. Neighbouring heads share a group's B and C.
    """
    tokens, heads, head_dim = x.shape
    groups, state_size = B.shape[1:]
    if heads % groups:
        raise ValueError(f"{heads} heads cannot share {groups} groups evenly")
    positions = positions_in_documents(documents.starts, tokens)
    if bf16_on_cuda(x, B, C) and _fits_triton(head_dim, state_size):
        return _in_triton(x, dt, A, B, C, D, dt_bias, positions, *dt_limit)
    return _in_pytorch(x, dt, A, B, C, D, dt_bias, positions, dt_limit)


def _fits_triton(head_dim: int, state_size: int) -> bool:
    if head_dim <= 64:
        return state_size <= 256
    return head_dim <= 128 and state_size <= 128


@torch.compiler.disable  # the loop over chunks would be compiled again for every length
def _in_pytorch(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    positions: Tensor,
    dt_limit: tuple[float, float],
) -> Tensor:
    tokens, groups = B.shape[:2]
    delta = F.softplus(at_least_fp32(dt) + dt_bias).clamp(*dt_limit)
    log_decay = (delta * A).masked_fill(positions[:, None] == 0, -math.inf)  # a decay of 0 starts a document
    scaled_x = at_least_fp32(x) * delta[..., None]
    with torch.autocast(x.device.type, enabled=False):
        inputs = (
            scaled_x.unflatten(1, (groups, -1)),
            log_decay.unflatten(1, (groups, -1)),
            at_least_fp32(B),
            at_least_fp32(C),
        )
        y = _chunked_scan(*map(_in_chunks, inputs))
    y = y.flatten(0, 1)[:tokens].flatten(1, 2)  # [tokens, heads, head_dim]
    return (y + D[:, None] * at_least_fp32(x)).to(x.dtype)


def _in_chunks(rows: Tensor) -> Tensor:
    """From [tokens, ...] to [chunks, CHUNK, ...], padded with zeros."""
    chunks = max(-(-len(rows) // CHUNK), 1)
    padding = rows.new_zeros(chunks * CHUNK - len(rows), *rows.shape[1:])
    return torch.cat([rows, padding]).unflatten(0, (chunks, CHUNK))


def _chunked_scan(x: Tensor, log_decay: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """Indices: chunk c, target token t, source token s, group g, head in the group h, head_dim p, state n."""
    log_decay = log_decay.permute(0, 2, 3, 1)  # cght

    # What tokens receive from earlier ones in their own chunk.
    # Each span of decays is summed by itself: a difference of running sums would lose small terms after a huge one.
    is_after_source = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=x.device).tril(-1)
    decay = torch.where(is_after_source, log_decay[..., None], 0).cumsum(-2).exp()  # cghts
    scores = torch.einsum("ctgn,csgn->cgts", C, B).tril()
    y_within_chunk = torch.einsum("cghts,csghp->ctghp", decay * scores[:, :, None], x)

    # What each chunk adds to the state, and from that the state that enters each chunk.
    decay_to_end = decay[..., -1, :].permute(0, 3, 1, 2)  # csgh
    chunk_updates = torch.einsum("csghp,csgn->cghpn", x * decay_to_end[..., None], B)
    decay_from_start = log_decay.cumsum(-1).exp()  # cght
    states = [torch.zeros_like(chunk_updates[0])]
    for update, chunk_decay in zip(chunk_updates[:-1], decay_from_start[:-1, :, :, -1, None, None], strict=True):
        states.append(torch.addcmul(update, chunk_decay, states[-1]))

    y_from_state = torch.einsum("ctgn,cghpn->ctghp", C, torch.stack(states))
    y_from_state = y_from_state * decay_from_start.permute(0, 3, 1, 2)[..., None]
    return y_within_chunk + y_from_state


def _triton_forward(*arguments: Any) -> Tensor:
    from motley.kernels.mamba import scan_triton

    return scan_triton.forward(*arguments)


def _triton_backward(*arguments: Any) -> list[Tensor]:
    from motley.kernels.mamba import scan_triton_backward

    return scan_triton_backward.backward(*arguments)


_in_triton = differentiable_operator(
    "scan",
    "Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor D, Tensor dt_bias,"
    " Tensor positions, float dt_min, float dt_max",
    _triton_forward,
    _triton_backward,
)

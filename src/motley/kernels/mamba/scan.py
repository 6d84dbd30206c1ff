"""Mamba-2's selective scan within each document of a pack."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.kernels.documents import Documents
from motley.kernels.mamba.rows import positions_in_documents, widened
from motley.kernels.triton_operator import bf16_on_cuda, triton_operator

CHUNK = 32  # tokens that the plain version relates to each other by matmuls

_in_triton = triton_operator(
    "scan",
    "Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor D, Tensor dt_bias,"
    " Tensor positions, float low, float high",
    forward_in="mamba.scan_triton",
    backward_in="mamba.scan_triton_backward",
)


def scan(
    x: Tensor,  # [tokens, heads, head_dim]
    dt: Tensor,  # [tokens, heads]
    A: Tensor,  # [heads], negative
    B: Tensor,  # [tokens, groups, state]
    C: Tensor,  # [tokens, groups, state]
    D: Tensor,  # [heads]
    dt_bias: Tensor,  # [heads]
    documents: Documents,
    dt_limit: tuple[float, float] = (0.0, math.inf),
) -> Tensor:
    """With s = clamp(softplus(dt + dt_bias), *dt_limit): h = exp(A s) h + s B x and y = C h + D x.

    The state h is zero at each document's start. Neighbouring heads share a group's B and C.
    """
    (tokens, heads, head_dim), (groups, state) = x.shape, B.shape[1:]
    if heads % groups:
        raise ValueError(f"{heads} heads cannot share {groups} groups evenly")
    positions = positions_in_documents(documents.starts, tokens)
    if bf16_on_cuda(x, B, C) and head_dim <= 128 and state <= (256 if head_dim <= 64 else 128):
        return _in_triton(x, dt, A, B, C, D, dt_bias, positions, *dt_limit)
    return _in_matmuls(x, dt, A, B, C, D, dt_bias, positions, dt_limit)


@torch.compiler.disable  # the loop over chunks would be compiled again for every length
def _in_matmuls(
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
    step = F.softplus(widened(dt) + dt_bias).clamp(*dt_limit)
    log_decay = (step * A).masked_fill(positions[:, None] == 0, -math.inf)  # forgetting everything starts a document
    by_group = [part.unflatten(1, (groups, -1)) for part in (widened(x) * step[..., None], log_decay)]
    with torch.autocast(x.device.type, enabled=False):
        y = _over_chunks(*(_chunked(part) for part in (*by_group, widened(B), widened(C))))
    return (y.flatten(0, 1)[:tokens].flatten(1, 2) + D[:, None] * widened(x)).to(x.dtype)


def _chunked(rows: Tensor) -> Tensor:
    """[tokens, ...] as [chunks, CHUNK, ...], filled up with zeros."""
    chunks = max(-(-len(rows) // CHUNK), 1)
    return torch.cat([rows, rows.new_zeros(chunks * CHUNK - len(rows), *rows.shape[1:])]).unflatten(0, (chunks, CHUNK))


def _over_chunks(x: Tensor, log_decay: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """Indices: chunk c, reading token t, writing token s, group g, its head h, head_dim p, state n."""
    log_decay = log_decay.permute(0, 2, 3, 1)  # cght
    later = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=x.device).tril(-1)
    # Each span is summed by itself: a difference of running sums would lose small steps after a huge one.
    decay = torch.where(later, log_decay[..., None], 0).cumsum(-2).exp()  # cghts
    scores = torch.einsum("ctgn,csgn->cgts", C, B).tril()
    within = torch.einsum("cghts,csghp->ctghp", decay * scores[:, :, None], x)

    written = torch.einsum("csghp,csgn->cghpn", x * decay[..., -1, :].permute(0, 3, 1, 2)[..., None], B)
    kept = log_decay.cumsum(-1).exp()  # cght, of the state that enters the chunk
    states = [torch.zeros_like(written[0])]
    for new, share in zip(written[:-1], kept[:-1, :, :, -1, None, None], strict=True):
        states.append(torch.addcmul(new, share, states[-1]))
    return within + torch.einsum("ctgn,cghpn->ctghp", C, torch.stack(states)) * kept.permute(0, 3, 1, 2)[..., None]

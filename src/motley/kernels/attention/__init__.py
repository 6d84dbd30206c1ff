"""Attention within each document of a pack."""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from motley.kernels.attention import hopper as attention_hopper
from motley.kernels.documents import Documents
from motley.kernels.triton_operator import on_hopper

QUERY_BLOCK = 512  # rows of a sliding window's mask

# Before this flag existed, grouped heads went through to the kernel unasked.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def attention(q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> Tensor:
    """All are [tokens, heads, head_dim]; `k` and `v` may have fewer heads. A token sees `window` tokens, itself too."""
    if _has_kernel(q):
        if window is None and q.shape[-1] in (64, 128) and on_hopper():
            return attention_hopper.forward(q, k, v, documents.starts, documents.tiles)[0]
        starts, longest = documents.starts, documents.longest
        reach = (-1 if window is None else window - 1, 0)
        return varlen_attn(q, k, v, starts, starts, longest, longest, window_size=reach, **_GROUPED)  # type: ignore
    return _by_document(q, k, v, documents, partial(_causal, window=window))


def attention_both_ways(q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> Tensor:
    """For encoders: a token sees its whole document."""
    if _has_kernel(q):
        starts, longest = documents.starts, documents.longest
        return varlen_attn(q, k, v, starts, starts, longest, longest, window_size=(-1, -1))  # type: ignore
    return _by_document(q, k, v, documents, F.scaled_dot_product_attention)


def _has_kernel(q: Tensor) -> bool:
    return q.is_cuda and q.dtype == torch.bfloat16 and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256


@torch.compiler.disable
def _by_document(q: Tensor, k: Tensor, v: Tensor, documents: Documents, attend: Callable[..., Tensor]) -> Tensor:
    if not q.is_cuda:
        return _in_batches(q, k, v, documents, attend)
    # The memory-linear fp32 kernel of a GPU takes no grouped heads.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    pieces = (x.transpose(0, 1).unsqueeze(0).split(list(documents.lengths), dim=2) for x in (q, k, v))
    outputs = [attend(q, k, v) for q, k, v in zip(*pieces, strict=True)]
    return torch.cat([output[0].transpose(0, 1) for output in outputs])


def _in_batches(q: Tensor, k: Tensor, v: Tensor, documents: Documents, attend: Callable[..., Tensor]) -> Tensor:
    """Neighbours of one length share a call, which on the CPU costs more than a short document's arithmetic."""
    runs = [(len(list(run)), length) for length, run in groupby(documents.lengths)]
    pieces = (x.split([count * length for count, length in runs]) for x in (q, k, v))
    outputs = [
        attend(*(x.unflatten(0, run).transpose(1, 2) for x in qkv)) for run, *qkv in zip(runs, *pieces, strict=True)
    ]
    return torch.cat([output.transpose(1, 2).flatten(0, 1) for output in outputs])


def _causal(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """All are [documents, heads, length, head_dim]."""
    length, grouped = q.shape[2], q.shape[1] != k.shape[1]
    if window is None or length <= window:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)
    positions, blocks = torch.arange(length, device=q.device), []
    for start in range(0, length, QUERY_BLOCK):
        queries, keys = slice(start, start + QUERY_BLOCK), slice(max(start - window + 1, 0), start + QUERY_BLOCK)
        behind = positions[queries, None] - positions[keys]
        seen = (behind >= 0) & (behind < window)
        blocks.append(
            F.scaled_dot_product_attention(q[:, :, queries], k[:, :, keys], v[:, :, keys], seen, enable_gqa=grouped)
        )
    return torch.cat(blocks, dim=2)

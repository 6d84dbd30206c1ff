"""Attention within each document of a pack.

In bf16 on a GPU it takes the whole pack at once: in `hopper.py` or `bidirectional_hopper.py` where they apply, and else
in torch's `varlen_attn`. Everywhere else, `scaled_dot_product_attention` takes the documents apart.
"""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from motley.kernels.attention import bidirectional_hopper, hopper
from motley.kernels.documents import Documents
from motley.kernels.rotary import split_rotated
from motley.kernels.triton_operator import on_hopper

QUERY_BLOCK = 512  # the queries that share one mask, where the PyTorch version has a sliding window
UNLIMITED = -1  # as one side of `varlen_attn`'s window

# Versions of torch without this flag take grouped-query attention unasked.
_GQA_FLAG = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}

# Every operator that attention may come to, here and in transformers.
ATTENTION_OPERATORS = (
    "motley.attention",
    "motley.bidirectional_attention",
    "torch_attn._varlen_attn",
    "aten._scaled_dot_product_flash_attention",
    "aten._scaled_dot_product_flash_attention_for_cpu",
    "aten._scaled_dot_product_efficient_attention",
)

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # on [documents, heads, length, head_dim]


def attention(q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> Tensor:
    """Causal attention on [tokens, heads, head_dim]. `k` and `v` may have fewer heads than `q`.

    With a sliding `window`, a token sees so many tokens, itself included.
    """
    if not _fits_varlen_kernel(q):
        return _by_document(q, k, v, documents, partial(_causal_sdpa, window=window))
    if window is None and q.shape[-1] in hopper.HEAD_DIMS and on_hopper():
        tiles = documents.wide_tiles if q.shape[-1] == hopper.WIDE_HEAD_DIM else documents.tiles
        out, _ = hopper.causal_attention(q, k, v, documents.starts, tiles)
        return out
    starts, longest = documents.starts, documents.longest
    window_size = (UNLIMITED if window is None else window - 1, 0)
    return varlen_attn(q, k, v, starts, starts, longest, longest, window_size=window_size, **_GQA_FLAG)  # type: ignore


def bidirectional_attention(q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> Tensor:
    """Attention for encoders, in which a token sees its whole document."""
    if not _fits_varlen_kernel(q):
        return _by_document(q, k, v, documents, F.scaled_dot_product_attention)
    if q.shape[-1] in bidirectional_hopper.HEAD_DIMS and on_hopper():
        out, _ = bidirectional_hopper.attention(q, k, v, documents.tiles, documents.wide_tiles)
        return out
    starts, longest = documents.starts, documents.longest
    return varlen_attn(q, k, v, starts, starts, longest, longest, window_size=(UNLIMITED, UNLIMITED))  # type: ignore


def rotary_bidirectional_attention(qkv: Tensor, cos: Tensor, sin: Tensor, documents: Documents) -> Tensor:
    """The same on a GPU, from a joint projection whose q and k are still to be rotated. See `split_rotated`."""
    head_dim = 2 * cos.shape[-1]
    heads = qkv.shape[1] // (3 * head_dim)
    if head_dim == bidirectional_hopper.ROTARY_HEAD_DIM and on_hopper():
        return bidirectional_hopper.rotary_attention(qkv, cos, sin, heads, documents.tiles, documents.wide_tiles)
    q, k, v = split_rotated(qkv, cos, sin, heads, heads)
    return bidirectional_attention(q, k, v, documents)


def _fits_varlen_kernel(q: Tensor) -> bool:
    head_dim = q.shape[-1]
    return q.is_cuda and q.dtype == torch.bfloat16 and head_dim % 8 == 0 and head_dim <= 256


@torch.compiler.disable
def _by_document(q: Tensor, k: Tensor, v: Tensor, documents: Documents, attend: Attend) -> Tensor:
    if not q.is_cuda:
        return _in_batches_of_equal_length(q, k, v, documents, attend)
    # A GPU's memory-efficient kernel, which serves fp32, takes no grouped queries.
    group_size = q.shape[1] // k.shape[1]
    k = k.repeat_interleave(group_size, dim=1)
    v = v.repeat_interleave(group_size, dim=1)
    pieces = (x.transpose(0, 1).unsqueeze(0).split(list(documents.lengths), dim=2) for x in (q, k, v))
    outputs = [attend(*qkv) for qkv in zip(*pieces, strict=True)]
    return torch.cat([output[0].transpose(0, 1) for output in outputs])


def _in_batches_of_equal_length(q: Tensor, k: Tensor, v: Tensor, documents: Documents, attend: Attend) -> Tensor:
    """Neighbours of one length share a call, since on the CPU a call costs more than a short document's arithmetic."""
    batch_shapes = [(len(list(run)), length) for length, run in groupby(documents.lengths)]
    batch_tokens = [count * length for count, length in batch_shapes]
    pieces = (x.split(batch_tokens) for x in (q, k, v))
    outputs = []
    for batch_shape, *qkv in zip(batch_shapes, *pieces, strict=True):
        batched = (x.unflatten(0, batch_shape).transpose(1, 2) for x in qkv)
        outputs.append(attend(*batched))
    return torch.cat([output.transpose(1, 2).flatten(0, 1) for output in outputs])


def _causal_sdpa(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """Causal attention on [documents, heads, length, head_dim]."""
    length = q.shape[2]
    is_gqa = q.shape[1] != k.shape[1]
    if window is None or length <= window:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=is_gqa)
    positions = torch.arange(length, device=q.device)
    blocks = []
    for start in range(0, length, QUERY_BLOCK):
        queries = slice(start, start + QUERY_BLOCK)
        keys = slice(max(start - window + 1, 0), start + QUERY_BLOCK)
        distance = positions[queries, None] - positions[keys]
        mask = (distance >= 0) & (distance < window)
        blocks.append(
            F.scaled_dot_product_attention(q[:, :, queries], k[:, :, keys], v[:, :, keys], mask, enable_gqa=is_gqa)
        )
    return torch.cat(blocks, dim=2)

"""Causal attention on Hopper: Motley's Triton kernel for a pack of documents, and cuDNN for one long document.

torch's own kernel for packs takes over twice as long as the Triton kernel on short documents. The choice between Triton
and cuDNN is made inside the operators, as they run, so a pack of the other kind causes no recompilation.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from motley import private_apis
from motley.kernels.triton_operator import nondifferentiable_operator

HEAD_DIMS = (64, 128, 256)  # that the Triton kernel takes
WIDE_HEAD_DIM = 256  # for which it takes wide tiles
CUDNN_MIN_TOKENS = 8192  # a pack that is one document of at least so many tokens goes to cuDNN
CUDNN_LENGTH_MULTIPLE = 1024  # cuDNN plans anew for each length, so a document is padded to a multiple of this
# A shorter one goes there if it needs no padding, and `tokens² × channels` is enough to pay for cuDNN's extra passes.
CUDNN_MIN_WORK = 5e10


@torch.library.custom_op("motley::attention", mutates_args=())
def causal_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the result, and the log-sum-exp of each query's scores as [heads, tokens]."""
    from motley.kernels.attention import attention_triton

    q, k, v = (x.contiguous() for x in (q, k, v))
    if _is_for_cudnn(q, starts):
        return _cudnn_forward(q, k, v)
    return attention_triton.forward(q, k, v, tiles)


@causal_attention.register_fake
def _fake_results(q: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


def _fake_gradients(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v)]


@nondifferentiable_operator(_fake_gradients)
def _attention_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor, tiles: Tensor
) -> list[Tensor]:
    from motley.kernels.attention import attention_triton

    d_out, q, k, v = (x.contiguous() for x in (d_out, q, k, v))
    if _is_for_cudnn(q, starts):
        return _cudnn_backward(d_out, q, k, v, out, lse)
    return attention_triton.backward(d_out, q, k, v, out, lse, tiles)


def _save_for_backward(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, starts, tiles = inputs
    out, lse = output
    ctx.save_for_backward(q, k, v, out, lse, starts, tiles)


def _backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
    dq, dk, dv = _attention_backward(d_out, *ctx.saved_tensors)
    return dq, dk, dv, None, None


causal_attention.register_autograd(_backward, setup_context=_save_for_backward)


def _is_for_cudnn(q: Tensor, starts: Tensor) -> bool:
    tokens, heads, head_dim = q.shape
    is_one_document = len(starts) == 2
    pays_unpadded = tokens % CUDNN_LENGTH_MULTIPLE == 0 and tokens**2 * heads * head_dim >= CUDNN_MIN_WORK
    return is_one_document and (tokens >= CUDNN_MIN_TOKENS or pays_unpadded) and torch.backends.cudnn.is_available()


def _cudnn_forward(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = q.shape
    out, lse, *_ = private_apis.cudnn_attention(
        *map(_to_cudnn_layout, (q, k, v)), attn_bias=None, compute_log_sumexp=True, dropout_p=0.0, is_causal=True
    )
    return _from_cudnn_layout(out, tokens), lse.view(heads, -1)[:, :tokens].contiguous()


def _cudnn_backward(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
    tokens = len(q)
    padded = [_to_cudnn_layout(x) for x in (d_out, q, k, v, out)]
    padded_tokens = padded[0].shape[2]
    no_dropout_state = q.new_empty((), dtype=torch.int64)
    gradients = private_apis.cudnn_attention_backward(
        *padded,
        logsumexp=F.pad(lse, (0, padded_tokens - tokens))[None, :, :, None],
        philox_seed=no_dropout_state,
        philox_offset=no_dropout_state,
        attn_bias=None,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=padded_tokens,
        max_k=padded_tokens,
        dropout_p=0.0,
        is_causal=True,
    )
    return [_from_cudnn_layout(gradient, tokens) for gradient in gradients]


def _to_cudnn_layout(x: Tensor) -> Tensor:
    """From [tokens, heads, head_dim] to [1, heads, padded tokens, head_dim]. The padding is zeros."""
    padding = -len(x) % CUDNN_LENGTH_MULTIPLE
    if padding:
        x = F.pad(x, (0, 0, 0, 0, 0, padding))
    return x[None].transpose(1, 2)


def _from_cudnn_layout(x: Tensor, tokens: int) -> Tensor:
    return x[0].transpose(0, 1)[:tokens].contiguous()

"""Causal attention on Hopper, as two operators that choose their kernel by the pack's shape.

The choice is made as they run, so a pack of another kind needs no new program.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from motley import private_apis
from motley.kernels.triton_operator import plain_operator

LONG = 8192  # from here on, a pack of one document goes to cuDNN
PLANNED_LENGTHS = 1024  # cuDNN plans anew for each length, so it is given only multiples of this


def _for_cudnn(rows: Tensor) -> Tensor:
    """[1, heads, tokens, channels], filled up with zeros."""
    missing = -len(rows) % PLANNED_LENGTHS
    return (F.pad(rows, (0, 0, 0, 0, 0, missing)) if missing else rows)[None].transpose(1, 2)


def _from_cudnn(rows: Tensor, tokens: int) -> Tensor:
    return rows[0].transpose(0, 1)[:tokens].contiguous()


def _is_one_long(q: Tensor, starts: Tensor) -> bool:
    return len(starts) == 2 and len(q) >= LONG and torch.backends.cudnn.is_available()


@torch.library.custom_op("motley::attention", mutates_args=())
def forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, tiles: Tensor) -> tuple[Tensor, Tensor]:
    from motley.kernels.attention import attention_triton  # Triton comes only with torch's GPU builds

    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    if not _is_one_long(q, starts):
        return attention_triton.forward(q, k, v, tiles)
    out, log_sums, *_ = private_apis.cudnn_attention(*map(_for_cudnn, (q, k, v)), None, True, 0.0, True)
    return _from_cudnn(out, len(q)), log_sums.view(q.shape[1], -1)[:, : len(q)].contiguous()


@plain_operator(lambda _, q, k, v, *__: [rows.new_empty(rows.shape) for rows in (q, k, v)])
def _attention_backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor, starts: Tensor, tiles: Tensor
) -> list[Tensor]:
    from motley.kernels.attention import attention_triton

    dy, q, k, v = (rows.contiguous() for rows in (dy, q, k, v))
    if not _is_one_long(q, starts):
        dq, *shares = attention_triton.backward(dy, q, k, v, out, log_sums, tiles)
        return [dq, *(attention_triton.over_groups(share, k.shape[1]) for share in shares)]
    inputs, unused = [_for_cudnn(rows) for rows in (dy, q, k, v, out)], q.new_empty((), dtype=torch.int64)
    room = inputs[0].shape[2]
    log_sums = F.pad(log_sums, (0, room - len(q)))[None, :, :, None]
    gradients = private_apis.cudnn_attention_backward(
        *inputs, log_sums, unused, unused, None, None, None, room, room, 0.0, True
    )
    return [_from_cudnn(gradient, len(q)) for gradient in gradients]


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:])


backward = _attention_backward
forward.register_fake(lambda q, *_: (q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)))
forward.register_autograd(lambda ctx, dy, _: (*backward(dy, *ctx.saved_tensors), None, None), setup_context=_keep)

"""The output head and cross-entropy in one pass over chunks of rows, so that all logits never exist at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from motley.kernels.sums import Sum

CHUNK_LOGITS = {"cuda": 3 * 2**28, "cpu": 2**25}

# Turns [2, rows] of one slice of the vocabulary (log-sum-exp, the target's logit or 0) into those of the whole.
Combine = Callable[[Tensor], Tensor]


def head_loss(hidden: Tensor, weight: Tensor, targets: Tensor, scale: float, combine: Combine, widest: int) -> Tensor:
    """`scale` times the summed cross-entropy of `hidden @ weight.T`, in fp32.

    `weight` may be a slice of the vocabulary. `targets` count from its first row and may lie outside it.
    `widest` is the size of the largest slice: from it, all slices cut the rows into the same chunks.
    If `weight` has a `Sum`, its gradient joins that at once, so the result's own gradient must be 1.
    """
    wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (hidden, weight)]
    chunks = max(-(-len(hidden) * widest // CHUNK_LOGITS[hidden.device.type]), 1)
    return _HeadLoss.apply(hidden, weight, targets, scale, combine, chunks, wanted)


class _HeadLoss(torch.autograd.Function):
    """Gradients are worked out in the forward pass, while a chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        scale: float,
        combine: Combine,
        chunks: int,
        wanted: list[bool],
    ) -> Tensor:
        measure, to_gradient = _kernels(hidden)
        total = hidden.new_zeros((), dtype=torch.float32)
        d_hidden, d_weight, joins = [], None, Sum.of(weight)
        for rows, labels in zip(hidden.tensor_split(chunks), targets.tensor_split(chunks), strict=True):
            logits = rows @ weight.T
            log_sum, picked = combine(measure(logits, labels))
            total += (log_sum - picked).sum()
            if any(wanted):
                d_logits = to_gradient(logits, labels, log_sum, scale)
                d_hidden += [d_logits @ weight] if wanted[0] else []
                if wanted[1] and joins:
                    joins.add_product(d_logits, rows)
                elif wanted[1]:
                    d_weight = d_logits.T @ rows if d_weight is None else d_weight.addmm_(d_logits.T, rows)
                del d_logits
            del logits  # before the next chunk's are made
        ctx.gradients = (torch.cat(d_hidden) if d_hidden else None, d_weight)
        return total * scale

    @staticmethod
    def backward(ctx: Any, *d_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if part is None else part.mul_(d_loss[0]) for part in gradients), *[None] * 5


def _kernels(hidden: Tensor) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    if not hidden.is_cuda:
        return measure_logits, logits_to_gradient
    from motley.kernels import loss_triton  # Triton comes only with torch's GPU builds

    return loss_triton.measure_logits, loss_triton.logits_to_gradient


def measure_logits(logits: Tensor, targets: Tensor) -> Tensor:
    """[2, rows]: each row's log-sum-exp, and its target's logit (0 if that lies outside)."""
    inside = targets.clamp(0, logits.shape[1] - 1)
    picked = logits.gather(1, inside[:, None])[:, 0].float() * (inside == targets)
    return torch.stack([logits.float().logsumexp(dim=1), picked])


def logits_to_gradient(logits: Tensor, targets: Tensor, log_sum: Tensor, scale: float) -> Tensor:
    """`scale × (softmax − one-hot)`. May overwrite `logits`."""
    inside = targets.clamp(0, logits.shape[1] - 1)
    gradient = logits.float().sub_(log_sum[:, None]).exp_()
    gradient.scatter_add_(1, inside[:, None], -(inside == targets).float()[:, None])
    return gradient.mul_(scale).to(logits.dtype)

"""The output head and cross-entropy in one pass over chunks of rows, so that all logits never exist at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from motley.kernels.main_grad import MainGrad
from motley.kernels.triton_operator import bf16_on_cuda, on_hopper

CHUNK_LOGITS = {"cuda": 3 * 2**28, "cpu": 2**25}
FARTHEST_BEHIND = 60.0  # in logits: a slice of the vocabulary that trails the rest by more has no probability left
WIDEST = 4096  # of a head whose matmul exponentiates too: cuBLAS's lead grows with the width, and the saving does not

# Turns [2, rows] of one slice of the vocabulary (log-sum-exp, the target's logit or 0) into those of the whole.
Combine = Callable[[Tensor], Tensor]


def head_loss(hidden: Tensor, weight: Tensor, targets: Tensor, scale: float, combine: Combine, widest: int) -> Tensor:
    """`scale` times the summed cross-entropy of `hidden @ weight.T`, in fp32.

    `weight` may be a slice of the vocabulary. `targets` count from its first row and may lie outside it.
    `widest` is the size of the largest slice: from it, all slices cut the rows into the same chunks.
    If `weight` has a `MainGrad`, its gradient joins that at once, so the result's own gradient must be 1.
    """
    wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (hidden, weight)]
    chunks = max(-(-len(hidden) * widest // chunk_logits(hidden.device.type, wanted[1])), 1)
    return _HeadLoss.apply(hidden, weight, targets, scale, combine, chunks, wanted)


def chunk_logits(device: str, trains: bool) -> int:
    """The most at once. Each chunk costs a head that trains a pass over its gradient, so on a GPU they are larger."""
    return CHUNK_LOGITS[device] * 5 // 3 if trains and device == "cuda" else CHUNK_LOGITS[device]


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
        total, joins = hidden.new_zeros((), dtype=torch.float32), MainGrad.of(weight)
        d_hidden, d_weight = torch.empty_like(hidden), None
        factors = hidden.new_empty((len(hidden), 1), dtype=torch.float32)
        pieces = (tensor.tensor_split(chunks) for tensor in (hidden, targets, d_hidden, factors))
        for rows, labels, d_rows, own_factors in zip(*pieces, strict=True):
            losses, d_logits, wholes = _cross_entropy(rows, weight, labels, combine)
            total += losses.sum()
            own_factors.copy_(scale / wholes[:, None])
            if wanted[0]:
                torch.mm(d_logits, weight, out=d_rows)
            if wanted[1]:
                scaled = torch.mul(rows, own_factors, out=torch.empty_like(rows))
                if joins:
                    joins.add_product(d_logits, scaled)
                else:
                    d_weight = d_logits.T @ scaled if d_weight is None else d_weight.addmm_(d_logits.T, scaled)
            del d_logits  # before the next chunk's are made
        ctx.gradients = d_hidden if wanted[0] else None, factors, d_weight
        return total * scale

    @staticmethod
    def backward(ctx: Any, *d_loss: Tensor) -> tuple[Tensor | None, ...]:
        (d_hidden, factors, d_weight), ctx.gradients = ctx.gradients, None
        scalings = (d_hidden, factors * d_loss[0]), (d_weight, d_loss[0])
        return *(None if part is None else part.mul_(by) for part, by in scalings), *[None] * 5


def _cross_entropy(rows: Tensor, weight: Tensor, targets: Tensor, combine: Combine) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss; and its logits' gradient, as a matrix and a divisor a row.

    Leaving the divisors to the next matmul's other operand saves a pass over the logits.
    """
    column = targets.clamp(0, len(weight) - 1)[:, None]
    here = column[:, 0] == targets
    powers, shifts, masses, picked = _powers(rows, weight, column)
    log_sums, picked = combine(torch.stack([shifts + masses.log(), picked * here]))
    wholes = (log_sums - shifts).clamp(max=FARTHEST_BEHIND).exp()
    at_targets = (torch.expm1(picked - log_sums) * wholes).to(powers.dtype)
    powers.scatter_(1, column, torch.where(here[:, None], at_targets[:, None], powers.gather(1, column)))
    return log_sums - picked, powers, wholes


def _powers(rows: Tensor, weight: Tensor, column: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The logits after `exponentiate`, what that returns, and each row's logit in its `column`."""
    size, width = weight.shape
    aligned = size % 8 == 0 and width % 8 == 0 and weight.data_ptr() % 16 == 0
    if bf16_on_cuda(rows, weight) and on_hopper() and aligned and width <= WIDEST and len(rows):
        from motley.kernels.loss import loss_hopper  # Triton comes only with torch's GPU builds

        return loss_hopper.powers(rows.contiguous(), weight.contiguous(), column)
    logits = rows @ weight.T
    picked = logits.gather(1, column)[:, 0].to(torch.float32)
    return logits, *exponentiate(logits), picked


def exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    """In place, after a shift that keeps them in range. Returns each row's shift and sum, in fp32."""
    if logits.is_cuda:
        from motley.kernels.loss import loss_triton  # Triton comes only with torch's GPU builds

        return loss_triton.exponentiate(logits)
    shifts = logits.amax(dim=1).float()
    powers = logits.float().sub_(shifts[:, None]).exp_()
    logits.copy_(powers)
    return shifts, powers.sum(dim=1)


def measure_logits(logits: Tensor, targets: Tensor) -> Tensor:
    """[2, rows], as `Combine` takes them. This and the next are the loss's two halves, for callers with own logits."""
    inside = targets.clamp(0, logits.shape[1] - 1)
    picked = logits.gather(1, inside[:, None])[:, 0].float() * (inside == targets)
    return torch.stack([logits.float().logsumexp(dim=1), picked])


def logits_to_gradient(logits: Tensor, targets: Tensor, log_sum: Tensor, scale: float) -> Tensor:
    """`scale × (softmax − one-hot)`. May overwrite `logits`."""
    inside = targets.clamp(0, logits.shape[1] - 1)
    gradient = logits.float().sub_(log_sum[:, None]).exp_()
    gradient.scatter_add_(1, inside[:, None], -(inside == targets).float()[:, None])
    return gradient.mul_(scale).to(logits.dtype)

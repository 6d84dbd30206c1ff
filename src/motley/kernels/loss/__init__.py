"""The output head and a loss on its log-probabilities, fused over chunks of rows, so all logits never exist at once.

Gradients are worked out in the forward pass, while a chunk's logits are at hand. The softmax is left unnormalised:
each row's divisor goes into the next matmul's other operand, which saves a pass over the logits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from motley.kernels.main_grad import MainGrad, accumulate_product
from motley.kernels.triton_operator import bf16_on_cuda, on_hopper

CHUNK_LOGITS = {"cuda": 3 * 2**27, "cpu": 2**25}
FARTHEST_BEHIND = 60.0  # in logits: a slice of the vocabulary that trails the rest by more has no probability left
WIDEST = 4096  # of a head whose matmul exponentiates too: cuBLAS's lead grows with the width, and the saving does not

# Turns [2, rows, ...] of one slice of the vocabulary (log-sum-exp, the target's logit or 0) into those of the whole.
Combine = Callable[[Tensor], Tensor]
# From the targets' log-probabilities in some rows, and which rows these are, to each row's loss.
RowLoss = Callable[[Tensor, slice], Tensor]


def cross_entropy(log_probs: Tensor, _rows: slice) -> Tensor:
    return -log_probs


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    scale: float,
    combine: Combine,
    widest: int,
    row_loss: RowLoss = cross_entropy,
) -> Tensor:
    """`scale` times the summed loss of the rows of `hidden @ weight.T`, in fp32.

    `weight` may be a slice of the vocabulary. `targets` count from its first row and may lie outside it.
    `widest` is the size of the largest slice: from it, all slices cut the rows into the same chunks.
    The result takes any gradient, and is cheapest with `unit_gradient`.
    """
    hidden_trains = torch.is_grad_enabled() and hidden.requires_grad
    weight_trains = torch.is_grad_enabled() and weight.requires_grad
    chunks = max(ceil(len(hidden) * widest / chunk_logits(hidden.device.type, weight_trains)), 1)
    problem = _Problem(targets, scale, combine, row_loss, chunks, hidden_trains, weight_trains)
    return _HeadLoss.apply(hidden, weight, problem)


def chunk_logits(device: str, trains: bool) -> int:
    """The most at once. Each chunk costs a head that trains a pass over its gradient, so on a GPU they are larger."""
    return CHUNK_LOGITS[device] * 10 // 3 if trains and device == "cuda" else CHUNK_LOGITS[device]


@cache
def unit_gradient(device: torch.device) -> Tensor:
    """A gradient of 1 that the loss recognises by its address, and so without waiting for the device."""
    return torch.ones((), device=device)


@dataclass(frozen=True)
class _Problem:
    targets: Tensor
    scale: float
    combine: Combine
    row_loss: RowLoss
    chunks: int
    hidden_trains: bool
    weight_trains: bool


class _ChunkResult(NamedTuple):
    losses: Tensor  # [rows]
    d_logits: Tensor  # [rows, vocabulary]: the logits' gradient, less its rows' factors
    factors: Tensor  # [rows, 1]


class _HeadLoss(torch.autograd.Function):
    """The weight's gradient waits in a buffer for the incoming gradient, unless the step has an fp32 sum of it already.

    A second buffer of that size would cost much memory. So the gradient then joins the sum at once, as if the incoming
    one were 1, and any other has the backward pass compute the logits again to add the difference.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, problem: _Problem) -> Tensor:
        main_grad = MainGrad.of(weight) if problem.weight_trains else None
        running_sum = main_grad.total if main_grad else None
        added_early = running_sum is not None and running_sum.dtype == torch.float32
        d_weight = running_sum if added_early else None
        d_weight_dtype = torch.float32 if main_grad and not main_grad.single_pack else weight.dtype

        total = hidden.new_zeros((), dtype=torch.float32)
        d_hidden = torch.empty_like(hidden) if problem.hidden_trains else None
        factors = hidden.new_empty((len(hidden), 1), dtype=torch.float32)
        for rows in chunk_rows(len(hidden), problem.chunks):
            chunk = _chunk(hidden, weight, rows, problem)
            total += chunk.losses.sum()
            factors[rows] = chunk.factors
            if d_hidden is not None:
                torch.mm(chunk.d_logits, weight, out=d_hidden[rows])
            if problem.weight_trains:
                weighted = scaled(hidden[rows], chunk.factors)
                d_weight = accumulate_product(d_weight, chunk.d_logits, weighted, d_weight_dtype)
            del chunk  # before the next one's logits are made

        ctx.problem = problem
        ctx.main_grad = main_grad
        ctx.gradients = d_hidden, factors, None if added_early else d_weight
        ctx.save_for_backward(*((hidden, weight) if added_early else ()))
        return total * problem.scale

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (d_loss,) = incoming
        d_hidden, factors, d_weight = ctx.gradients
        ctx.gradients = None  # they are changed in place, so there can be no second backward pass
        is_unit = d_loss.data_ptr() == unit_gradient(d_loss.device).data_ptr()

        if d_hidden is not None:
            d_hidden.mul_(factors * d_loss)
        if ctx.saved_tensors and not is_unit:
            hidden, weight = ctx.saved_tensors
            _add_weight_gradient(ctx.main_grad, hidden, weight, ctx.problem, times=d_loss - 1)
        if d_weight is not None and not is_unit:
            d_weight.mul_(d_loss)
        if d_weight is not None and ctx.main_grad:
            ctx.main_grad.add(d_weight)  # autograd would round it to the weight's dtype
            d_weight = None
        return d_hidden, d_weight, None


def _add_weight_gradient(main_grad: MainGrad, hidden: Tensor, weight: Tensor, problem: _Problem, times: Tensor) -> None:
    for rows in chunk_rows(len(hidden), problem.chunks):
        chunk = _chunk(hidden, weight, rows, problem)
        main_grad.add_product(chunk.d_logits, scaled(hidden[rows], chunk.factors * times))
        del chunk


def chunk_rows(count: int, chunks: int) -> list[slice]:
    """As `tensor_split` cuts: the first chunks have one row more."""
    size, longer = divmod(count, chunks)
    edges = [number * size + min(number, longer) for number in range(chunks + 1)]
    return [slice(edges[number], edges[number + 1]) for number in range(chunks)]


def scaled(rows: Tensor, factors: Tensor) -> Tensor:
    """Multiplied in fp32, and rounded once."""
    return torch.mul(rows, factors, out=torch.empty_like(rows))


def _chunk(hidden: Tensor, weight: Tensor, rows: slice, problem: _Problem) -> _ChunkResult:
    log_probs, d_logits, divisors = target_log_probs(hidden[rows], weight, problem.targets[rows], problem.combine)
    with torch.enable_grad():
        losses = problem.row_loss(log_probs.requires_grad_(), rows)
        (d_log_probs,) = torch.autograd.grad(losses.sum(), log_probs)
    factors = divisors.reciprocal() * (d_log_probs * -problem.scale)
    return _ChunkResult(losses.detach(), d_logits, factors[:, None])


def target_log_probs(
    hidden: Tensor, weight: Tensor, targets: Tensor, combine: Combine
) -> tuple[Tensor, Tensor, Tensor]:
    """The targets' log-probabilities; and `softmax − one-hot`, as a matrix and a divisor for each row."""
    column = targets.clamp(0, len(weight) - 1)[:, None]
    is_local = column[:, 0] == targets
    exp_logits, shifts, row_sums, target_logits = _exp_logits(hidden, weight, column)
    log_sums, target_logits = combine(torch.stack([shifts + row_sums.log(), target_logits * is_local]))
    log_probs = target_logits - log_sums
    divisors = (log_sums - shifts).clamp(max=FARTHEST_BEHIND).exp()
    at_targets = (torch.expm1(log_probs) * divisors).to(exp_logits.dtype)
    exp_logits.scatter_(1, column, torch.where(is_local[:, None], at_targets[:, None], exp_logits.gather(1, column)))
    return log_probs, exp_logits, divisors


def _exp_logits(hidden: Tensor, weight: Tensor, column: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The logits after `exponentiate`, the shifts and sums that it returns, and each row's logit in its `column`."""
    vocabulary, width = weight.shape
    is_aligned = vocabulary % 8 == 0 and width % 8 == 0 and weight.data_ptr() % 16 == 0
    if bf16_on_cuda(hidden, weight) and on_hopper() and is_aligned and width <= WIDEST and len(hidden):
        from motley.kernels.loss import loss_hopper  # Triton comes only with torch's GPU builds

        return loss_hopper.exp_logits(hidden.contiguous(), weight.contiguous(), column)
    logits = hidden @ weight.T
    target_logits = logits.gather(1, column)[:, 0].to(torch.float32)
    return logits, *exponentiate(logits), target_logits


def exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    """In place, after a shift that keeps them in range. Returns each row's shift and sum, in fp32."""
    if logits.is_cuda:
        from motley.kernels.loss import loss_triton  # Triton comes only with torch's GPU builds

        return loss_triton.exponentiate(logits)
    shifts = logits.amax(dim=1).float()
    exp_logits = logits.float().sub_(shifts[:, None]).exp_()
    logits.copy_(exp_logits)
    return shifts, exp_logits.sum(dim=1)

"""Dropless mixture of experts: rows sorted by expert, then one grouped matmul."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.kernels.main_grad import summing
from motley.kernels.triton_operator import bf16_on_cuda, plain_operator

MOST = 2048  # scores that a program of the Triton kernel holds in its registers


def grouped_linear(rows: Tensor, weight: Tensor, counts: Tensor, anchor: Tensor | None = None) -> Tensor:
    """`rows` are sorted by expert, `counts` of each. `weight` is the experts' `[outputs, inputs]`, stacked by rows."""
    weights = weight.unflatten(0, (len(counts), -1))
    aligned = weights.shape[1] % 8 == 0 and weights.shape[2] % 8 == 0
    if not (bf16_on_cuda(rows) and aligned and len(rows)):
        return _one_by_one(rows, weights, counts)
    ends = counts.cumsum(0, dtype=torch.int32)
    if anchor is None:
        return F.grouped_mm(rows, weights.mT, offs=ends)
    return summing(F.grouped_mm(rows, weights.detach().mT, offs=ends), rows, weight.detach(), anchor, ends)


@torch.compiler.disable
def _one_by_one(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """An expert without rows runs too, so that it stays in the graph."""
    return torch.cat([F.linear(own, weight) for own, weight in zip(rows.split(counts.tolist()), weights, strict=True)])


def top_k_experts(scores: Tensor, count: int) -> Tensor:
    """The columns of each row's highest scores, from the highest down."""
    return _best(scores, count) if scores.is_cuda and scores.shape[1] <= MOST else scores.topk(count, dim=1).indices


@plain_operator(lambda scores, count: scores.new_empty((scores.shape[0], count), dtype=torch.int64))
def _best(scores: Tensor, count: int) -> Tensor:
    from motley.kernels.moe import experts_triton  # Triton comes only with torch's GPU builds

    return experts_triton.top_k_experts(scores.contiguous(), count, MOST)


def sort_by_expert(keys: Tensor, limit: int | None = None) -> tuple[Tensor, Tensor]:
    """The permutation that sorts these keys, and the one that undoes it. Keys below a low `limit` sort faster."""
    order = (keys.short() if limit is not None and limit <= 2**15 else keys).argsort(stable=True)
    return order, torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))


def permute(rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """`rows[order]`. Knowing the inverse, its backward pass is a gather too, and needs no atomic additions."""
    return _Permute.apply(rows, order, inverse)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, *ctx.saved_tensors), None, None


def dispatch(rows: Tensor, order: Tensor, places: Tensor) -> Tensor:
    """A copy of each row for each of its choices, sorted by expert. `places` is [tokens, top_k]: where each went."""
    return _Dispatch.apply(rows, order, places)


def combine(answers: Tensor, weights: Tensor, order: Tensor, places: Tensor) -> Tensor:
    """Each token's answers, weighted and summed in fp32."""
    return _Combine.apply(answers, weights, order, places)


def _summed(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    """Choice by choice: the compiler makes a far faster kernel of that than of a sum along an axis."""
    terms = [rows.index_select(0, column).float() for column in places.unbind(1)]
    if weights is not None:
        terms = [term * weight for term, weight in zip(terms, weights.split(1, 1), strict=True)]
    return sum(terms[1:], terms[0]).to(rows.dtype)


def _spread_out(rows: Tensor, places: Tensor, *_: Tensor | None) -> tuple[Tensor, Tensor]:
    return rows.new_empty((places.numel(), rows.shape[1])), rows.new_empty(places.shape, dtype=torch.float32)


@plain_operator(_spread_out)
def _spread(rows: Tensor, places: Tensor, weights: Tensor | None, answers: Tensor | None) -> tuple[Tensor, Tensor]:
    """With `weights`, the copies are scaled by them, and each row's products with its `answers` come too."""
    from motley.kernels.moe import experts_triton  # Triton comes only with torch's GPU builds

    weights, answers = (own if own is None else own.contiguous() for own in (weights, answers))
    return experts_triton.spread(rows.contiguous(), places.contiguous(), weights, answers)


@torch.compiler.allow_in_graph
class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return _spread(rows, places, None, None)[0] if bf16_on_cuda(rows) else rows[order // places.shape[1]]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _summed(gradient, ctx.saved_tensors[0], None), None, None


@torch.compiler.allow_in_graph
class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, answers: Tensor, weights: Tensor, order: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(answers, weights, order, places)
        return _summed(answers, places, weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        answers, weights, order, places = ctx.saved_tensors
        if bf16_on_cuda(gradient):
            d_answers, d_weights = _spread(gradient, places, weights, answers)
            return d_answers, d_weights, None, None
        own = gradient.index_select(0, order // places.shape[1]).float()
        return (own * weights.flatten()[order, None]).to(answers.dtype), (own * answers).sum(dim=1)[places], None, None


def fp32_linear(x: Tensor, weight: Tensor) -> Tensor:
    """With a result in fp32, for a router's scores."""
    return _wide_linear(x, weight) if bf16_on_cuda(x, weight) else F.linear(x.float(), weight.float())


@torch.library.custom_op("motley::wide_linear", mutates_args=())
def _wide_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def _wide_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    x, weight = ctx.saved_tensors
    return gradient.to(x.dtype) @ weight, gradient.to(x.dtype).T @ x


_wide_linear.register_fake(lambda x, weight: x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32))
_wide_linear.register_autograd(_wide_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))

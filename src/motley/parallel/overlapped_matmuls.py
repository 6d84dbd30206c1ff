"""Tensor parallelism's matmuls, joined with their collectives: a rank multiplies its own rows while the others travel.

That hides all of a collective at `tp` 2, and less the more ranks there are. The two operators are each other's
transposes. They serve compiled blocks, where a collective on its own would block.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from motley.kernels.main_grad import add_to_main_grad
from motley.kernels.triton_operator import nondifferentiable_operator
from motley.parallel.collectives import group_named
from motley.parallel.groups import Group


def gather_and_project(x: Tensor, weights: Sequence[Tensor], anchor: Tensor | None, group: str) -> Sequence[Tensor]:
    """Each weight's linear layer on all ranks' rows. With an `anchor`, the gradients go straight to `MainGrad`s."""
    return _GatherAndProject.apply(x, group, anchor, *_detached_if(anchor, weights))


def project_and_scatter(x: Tensor, weight: Tensor, anchor: Tensor | None, group: str) -> Tensor:
    """This rank's rows of the sum of all ranks' linear layers."""
    return _ProjectAndScatter.apply(x, group, anchor, *_detached_if(anchor, [weight]))


def _detached_if(anchor: Tensor | None, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    return weights if anchor is None else [weight.detach() for weight in weights]


def _own_and_others(rows: int, group: Group) -> tuple[slice, list[slice]]:
    """Of all ranks' rows: this rank's, and the runs before and after them."""
    each = rows // group.size
    own = slice(group.index * each, (group.index + 1) * each)
    others = [slice(0, own.start), slice(own.stop, rows)]
    return own, [run for run in others if run.start < run.stop]


def _empty_gathered(x: Tensor, matrices: list[Tensor], group: str) -> list[Tensor]:
    rows = x.shape[0] * group_named(group).size
    return [x.new_empty((rows, tensor.shape[1])) for tensor in (x, *matrices)]


@nondifferentiable_operator(_empty_gathered)
def _gather_matmuls(x: Tensor, matrices: list[Tensor], group: str) -> list[Tensor]:
    """All ranks' rows, and then their product with each matrix."""
    ranks = group_named(group)
    gathered, *products = _empty_gathered(x, matrices, group)
    own, others = _own_and_others(len(gathered), ranks)
    arriving = ranks.all_gather([gathered], [x.contiguous()])
    for matrix, product in zip(matrices, products, strict=True):
        torch.mm(x, matrix, out=product[own])
    arriving.wait()
    for matrix, product in zip(matrices, products, strict=True):
        for run in others:
            torch.mm(gathered[run], matrix, out=product[run])
    return [gathered, *products]


def _empty_scattered(xs: list[Tensor], matrices: list[Tensor], group: str) -> Tensor:
    return xs[0].new_empty((xs[0].shape[0] // group_named(group).size, matrices[0].shape[1]))


@nondifferentiable_operator(_empty_scattered)
def _matmuls_scatter(xs: list[Tensor], matrices: list[Tensor], group: str) -> Tensor:
    """This rank's rows of `x @ matrix`, summed over the pairs and the ranks."""
    ranks = group_named(group)
    partial = xs[0].new_empty((len(xs[0]), matrices[0].shape[1]))
    own, others = _own_and_others(len(partial), ranks)
    partial[own] = 0
    for run in others:
        _sum_of_products(xs, matrices, run, out=partial[run])
    leaving = ranks.reduce_scatter([_empty_scattered(xs, matrices, group)], [partial])
    own_term = _sum_of_products(xs, matrices, own, out=_empty_scattered(xs, matrices, group))
    (other_terms,) = leaving.wait()
    return own_term.add_(other_terms)


def _sum_of_products(xs: list[Tensor], matrices: list[Tensor], rows: slice, out: Tensor) -> Tensor:
    torch.mm(xs[0][rows], matrices[0], out=out)
    for x, matrix in zip(xs[1:], matrices[1:], strict=True):
        out.addmm_(x[rows], matrix)
    return out


def _weight_gradients(ctx: Any, dys: Sequence[Tensor], x: Tensor, weights: Sequence[Tensor]) -> list[Tensor | None]:
    """Those of the anchor and of each weight."""
    _, _, has_anchor, *trains = ctx.needs_input_grad
    if has_anchor:
        anchor_gradients = [add_to_main_grad(dy, x, weight, None) for dy, weight in zip(dys, weights, strict=True)]
        return [torch.cat(anchor_gradients).sum(0, keepdim=True), *(None for _ in weights)]
    return [None, *(dy.T @ x if is_trained else None for dy, is_trained in zip(dys, trains, strict=True))]


@torch.compiler.allow_in_graph
class _GatherAndProject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str, anchor: Tensor | None, *weights: Tensor) -> tuple[Tensor, ...]:
        gathered, *outputs = _gather_matmuls(x, [weight.T for weight in weights], group)
        ctx.save_for_backward(gathered, *weights)
        ctx.group = group
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        gathered, *weights = ctx.saved_tensors
        dx = _matmuls_scatter(list(dys), weights, ctx.group)
        return dx, None, *_weight_gradients(ctx, dys, gathered, weights)


@torch.compiler.allow_in_graph
class _ProjectAndScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str, anchor: Tensor | None, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.group = group
        return _matmuls_scatter([x], [weight.T], group)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        gathered_dy, dx = _gather_matmuls(dy, [weight], ctx.group)
        return dx, None, *_weight_gradients(ctx, [gathered_dy], x, [weight])

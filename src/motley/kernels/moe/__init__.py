"""The steps of a dropless mixture of experts: choose experts, sort rows by expert, run a grouped matmul, and combine.

Each token has `top_k` choices. `order` lists all choices sorted by expert, as indices into the flattened
[tokens, top_k]. `positions` is its inverse, shaped [tokens, top_k]: the sorted row that each choice went to.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.kernels.main_grad import with_main_grad
from motley.kernels.nf4 import count_inputs, dequantize, is_packed
from motley.kernels.triton_operator import bf16_on_cuda, nondifferentiable_operator

TOP_K_BLOCK = 2048  # the scores that a program of the Triton kernel holds in its registers


def fp32_linear(x: Tensor, weight: Tensor) -> Tensor:
    """A linear layer whose result is in fp32, for a router's scores."""
    if bf16_on_cuda(x, weight):
        return _linear_with_fp32_output(x, weight)
    return F.linear(x.float(), weight.float())


@torch.library.custom_op("motley::linear_with_fp32_output", mutates_args=())
def _linear_with_fp32_output(x: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(x, weight.T, out_dtype=torch.float32)


@_linear_with_fp32_output.register_fake
def _fake_fp32_output(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32)


def _save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _linear_backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
    x, weight = ctx.saved_tensors
    dx = dy.to(x.dtype) @ weight
    d_weight = dy.to(x.dtype).T @ x
    return dx, d_weight


_linear_with_fp32_output.register_autograd(_linear_backward, setup_context=_save_inputs)


def top_k_experts(scores: Tensor, top_k: int) -> Tensor:
    """The columns of each row's highest scores, from the highest down."""
    if scores.is_cuda and scores.shape[1] <= TOP_K_BLOCK:
        return _top_k_in_triton(scores, top_k)
    return scores.topk(top_k, dim=1).indices


def _fake_choices(scores: Tensor, top_k: int) -> Tensor:
    return scores.new_empty((scores.shape[0], top_k), dtype=torch.int64)


@nondifferentiable_operator(_fake_choices)
def _top_k_in_triton(scores: Tensor, top_k: int) -> Tensor:
    from motley.kernels.moe import moe_triton

    return moe_triton.top_k_experts(scores.contiguous(), top_k, TOP_K_BLOCK)


def sort_by_expert(keys: Tensor, limit: int | None = None) -> tuple[Tensor, Tensor]:
    """The permutation that sorts these keys, and its inverse. Keys known to be below a low `limit` sort faster."""
    if limit is not None and limit <= 2**15:
        keys = keys.short()
    order = keys.argsort(stable=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))
    return order, inverse


def dispatch(rows: Tensor, order: Tensor, positions: Tensor) -> Tensor:
    """A copy of each token's row for each of its choices, sorted by expert."""
    return _Dispatch.apply(rows, order, positions)


@torch.compiler.allow_in_graph
class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, positions: Tensor) -> Tensor:
        ctx.save_for_backward(positions)
        if bf16_on_cuda(rows):
            copies, _ = _scatter_to_experts(rows, positions, None, None)
            return copies
        top_k = positions.shape[1]
        return rows[order // top_k]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        (positions,) = ctx.saved_tensors
        return _sum_over_choices(dy, positions, None), None, None


def grouped_linear(rows: Tensor, weight: Tensor, counts: Tensor, anchor: Tensor | None = None) -> Tensor:
    """Each expert's linear layer on its rows, which are sorted by expert with `counts` for each.

    `weight` holds the experts' [outputs, inputs], stacked by rows. With an `anchor`, its gradient is added straight to
    its `MainGrad`.
    """
    if is_packed(weight):
        return _PackedGroupedLinear.apply(rows, weight, counts)
    weights = weight.unflatten(0, (len(counts), -1))
    aligned = weights.shape[1] % 8 == 0 and weights.shape[2] % 8 == 0
    if not (bf16_on_cuda(rows) and aligned and len(rows)):
        return _expert_by_expert(rows, weights, counts)
    ends = counts.cumsum(0, dtype=torch.int32)
    if anchor is None:
        return F.grouped_mm(rows, weights.mT, offs=ends)
    outputs = F.grouped_mm(rows, weights.detach().mT, offs=ends)
    return with_main_grad(outputs, rows, weight.detach(), anchor, ends)


@torch.compiler.allow_in_graph
class _PackedGroupedLinear(torch.autograd.Function):
    """For a weight in nf4. Each pass dequantizes it anew, so that its values are never kept."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(weight, counts)
        return _packed_grouped_matmul(rows, weight, counts, True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        weight, counts = ctx.saved_tensors
        return _packed_grouped_matmul(dy, weight, counts, False), None, None


def _fake_product(rows: Tensor, weight: Tensor, counts: Tensor, transposed: bool) -> Tensor:
    columns = weight.shape[0] // counts.shape[0] if transposed else count_inputs(weight)
    return rows.new_empty((rows.shape[0], columns))


@nondifferentiable_operator(_fake_product)
def _packed_grouped_matmul(rows: Tensor, weight: Tensor, counts: Tensor, transposed: bool) -> Tensor:
    matrices = dequantize(weight, rows.dtype).unflatten(0, (len(counts), -1))
    if transposed:
        matrices = matrices.mT
    if fits_grouped_kernels(rows) and fits_grouped_kernels(matrices) and len(rows):
        return F.grouped_mm(rows.contiguous(), matrices, offs=counts.cumsum(0, dtype=torch.int32))
    return torch.cat([x @ matrix for x, matrix in zip(rows.split(counts.tolist()), matrices, strict=True)])


@torch.compiler.disable
def _expert_by_expert(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """An expert without rows runs too, so that it stays in the autograd graph."""
    rows_by_expert = rows.split(counts.tolist())
    return torch.cat([F.linear(x, weight) for x, weight in zip(rows_by_expert, weights, strict=True)])


def fits_grouped_kernels(matrix: Tensor) -> bool:
    return bf16_on_cuda(matrix) and matrix.shape[-1] % 8 == 0


def grouped_matmul(rows: Tensor, matrices: Tensor, counts: list[int], ends: Tensor) -> Tensor:
    """Each expert's rows times its matrix, where the host knows the `counts` too."""
    if fits_grouped_kernels(rows) and fits_grouped_kernels(matrices):
        return F.grouped_mm(rows, matrices, offs=ends)
    return torch.cat([x @ matrix for x, matrix in zip(rows.split(counts), matrices, strict=True)])


def combine(expert_outputs: Tensor, weights: Tensor, order: Tensor, positions: Tensor) -> Tensor:
    """Each token's outputs from its experts, times the router's `weights` of [tokens, top_k], summed in fp32."""
    return _Combine.apply(expert_outputs, weights, order, positions)


@torch.compiler.allow_in_graph
class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, expert_outputs: Tensor, weights: Tensor, order: Tensor, positions: Tensor) -> Tensor:
        ctx.save_for_backward(expert_outputs, weights, order, positions)
        return _sum_over_choices(expert_outputs, positions, weights)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None, None]:
        expert_outputs, weights, order, positions = ctx.saved_tensors
        if bf16_on_cuda(dy):
            d_outputs, d_weights = _scatter_to_experts(dy, positions, weights, expert_outputs)
        else:
            top_k = positions.shape[1]
            sorted_dy = dy.index_select(0, order // top_k).float()
            d_outputs = (sorted_dy * weights.flatten()[order, None]).to(expert_outputs.dtype)
            d_weights = (sorted_dy * expert_outputs).sum(dim=1)[positions]
        return d_outputs, d_weights, None, None


def _sum_over_choices(rows: Tensor, positions: Tensor, weights: Tensor | None) -> Tensor:
    """Adds one choice after another: the compiler makes a far faster kernel of that than of a sum along an axis."""
    terms = [rows.index_select(0, column).float() for column in positions.unbind(1)]
    if weights is not None:
        terms = [term * weight for term, weight in zip(terms, weights.split(1, dim=1), strict=True)]
    return sum(terms[1:], terms[0]).to(rows.dtype)


def _fake_scatter(rows: Tensor, positions: Tensor, *_: Tensor | None) -> tuple[Tensor, Tensor]:
    return rows.new_empty((positions.numel(), rows.shape[1])), rows.new_empty(positions.shape, dtype=torch.float32)


@nondifferentiable_operator(_fake_scatter)
def _scatter_to_experts(
    rows: Tensor, positions: Tensor, weights: Tensor | None, expert_outputs: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Copies each token's row to its `positions`. This serves `dispatch`, and the backward pass of `combine`.

    For the latter, the copies are scaled by `weights`, and the second result holds the dot products of each row with
    its `expert_outputs`.
    """
    from motley.kernels.moe import moe_triton

    if weights is not None:
        weights = weights.contiguous()
    if expert_outputs is not None:
        expert_outputs = expert_outputs.contiguous()
    return moe_triton.scatter_to_experts(rows.contiguous(), positions.contiguous(), weights, expert_outputs)

"""Expert parallelism: rows travel to the ranks that hold their experts, and back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from motley.kernels.moe import permute, sort_by_expert
from motley.models.parallel_hooks import ParallelHooks
from motley.parallel.groups import Group
from motley.parallel.mesh import Mesh


class ExpertParallelHooks(ParallelHooks):
    def __init__(self, mesh: Mesh) -> None:
        self.ep, self.slices = mesh.ep, mesh.slices

    def sum_over_slices(self, counts: Tensor) -> Tensor:
        self.slices.sum_([counts])
        return counts

    def at_experts(self, experts: Callable[[Tensor, Tensor], Tensor], rows: Tensor, counts: Tensor) -> Tensor:
        if (size := self.ep.size) == 1:
            return experts(rows, counts)
        asked = counts.view(size, -1)  # [ranks, their experts]
        arriving = self.ep.all_to_all(asked, [1] * size, [1] * size).wait()  # [ranks, this rank's experts]
        sends, receives = torch.stack([asked.sum(dim=1), arriving.sum(dim=1)]).tolist()  # the one wait for the device
        own = torch.arange(asked.shape[1], device=counts.device).repeat(size)
        keys = own.repeat_interleave(arriving.flatten(), output_size=sum(receives))
        order, inverse = sort_by_expert(keys, asked.shape[1])
        arrived = _AllToAll.apply(rows, self.ep, sends, receives)
        answers = experts(permute(arrived, order, inverse), arriving.sum(dim=0))
        return _AllToAll.apply(permute(answers, inverse, order), self.ep, receives, sends)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group, sends: list[int], receives: list[int]) -> Tensor:
        ctx.group, ctx.back = group, (receives, sends)
        return group.all_to_all(rows, sends, receives).wait()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.group.all_to_all(gradient, *ctx.back).wait(), None, None, None

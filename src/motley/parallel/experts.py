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
        self.ep = mesh.ep
        self.slices = mesh.slices

    def sum_over_slices(self, counts: Tensor) -> Tensor:
        self.slices.sum_([counts])
        return counts

    def run_experts(self, experts: Callable[[Tensor, Tensor], Tensor], rows: Tensor, counts: Tensor) -> Tensor:
        ranks = self.ep.size
        if ranks == 1:
            return experts(rows, counts)
        outgoing = counts.view(ranks, -1)  # [ranks, their experts]
        incoming = self.ep.all_to_all(outgoing, [1] * ranks, [1] * ranks).wait()  # [ranks, this rank's experts]
        # The layer's one wait for the device.
        send_counts, receive_counts = torch.stack([outgoing.sum(dim=1), incoming.sum(dim=1)]).tolist()

        # Rows arrive rank by rank, and the experts take them expert by expert.
        local_experts = incoming.shape[1]
        expert_of_run = torch.arange(local_experts, device=counts.device).repeat(ranks)
        expert_of_row = expert_of_run.repeat_interleave(incoming.flatten(), output_size=sum(receive_counts))
        order, inverse = sort_by_expert(expert_of_row, local_experts)

        arrived = _AllToAll.apply(rows, self.ep, send_counts, receive_counts)
        outputs = experts(permute(arrived, order, inverse), incoming.sum(dim=0))
        return _AllToAll.apply(permute(outputs, inverse, order), self.ep, receive_counts, send_counts)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group, send_counts: list[int], receive_counts: list[int]) -> Tensor:
        ctx.group = group
        ctx.counts = send_counts, receive_counts
        return group.all_to_all(rows, send_counts, receive_counts).wait()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        sent, received = ctx.counts
        return ctx.group.all_to_all(gradient, received, sent).wait(), None, None, None

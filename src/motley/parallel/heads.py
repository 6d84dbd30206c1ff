"""Tensor and context parallelism for attention and Mamba, which both have heads that share groups.

Within such a block a rank holds its context rank's rows for its own heads. As in Ulysses, an all-to-all exchanges them
for the whole pack on fewer heads, so documents, windows and the scan's state need no special case.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.models.parallel_hooks import ParallelHooks
from motley.parallel import collectives, overlapped_matmuls
from motley.parallel.groups import Group
from motley.parallel.mesh import Mesh
from motley.schedule.topology import share


def _name_unless_alone(group: Group) -> str | None:
    return collectives.name_of(group) if group.size > 1 else None


def group_repeats(heads: int, groups: int, ranks: int) -> int:
    """How many copies of each group are needed for the ranks to get equally many."""
    heads_per_group = heads // groups
    return heads_per_group // math.gcd(heads_per_group, heads // ranks)


class SequenceParallelHooks(ParallelHooks):
    """Megatron's sequence parallelism: all-gather before a block's projections, and reduce-scatter after them."""

    splits_rows = True

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh  # its groups' names are valid only while they live
        self.tp = _name_unless_alone(mesh.tp)
        self.overlaps_matmuls = self.tp is not None

    def gather(self, hidden: Tensor) -> Tensor:
        return collectives.all_gather(hidden, self.tp) if self.tp else hidden

    def scatter(self, partial: Tensor) -> Tensor:
        return collectives.reduce_scatter(partial, self.tp) if self.tp else partial

    def gather_and_project(self, hidden: Tensor, weights: Sequence[Tensor], anchor: Tensor | None) -> Sequence[Tensor]:
        assert self.tp is not None
        return overlapped_matmuls.gather_and_project(hidden, weights, anchor, self.tp)

    def project_and_scatter(self, x: Tensor, weight: Tensor, anchor: Tensor | None) -> Tensor:
        assert self.tp is not None
        return overlapped_matmuls.project_and_scatter(x, weight, anchor, self.tp)


class ReplicatedBlockHooks(ParallelHooks):
    """After a block that every tensor rank has computed whole, each keeps its own rows."""

    def __init__(self, tp: Group) -> None:
        self.size = tp.size
        self.index = tp.index

    def scatter(self, partial: Tensor) -> Tensor:
        return partial.unflatten(0, (self.size, -1))[self.index]


class HeadParallelHooks(SequenceParallelHooks):
    """Groups (key/value heads, or Mamba's B and C) are repeated until they divide among the ranks.

    Where they don't divide among the tensor ranks to begin with, each projects them all and keeps those that its heads
    need.
    """

    def __init__(self, mesh: Mesh, head_ranks: Group, heads: int, groups: int) -> None:
        """`head_ranks` are the tensor ranks that share out the heads: all, or this one alone."""
        super().__init__(mesh)
        self.cp = _name_unless_alone(mesh.cp)
        self.cp_size = mesh.cp.size
        self.cp_index = mesh.cp.index
        self.heads = heads
        self.first_head = share(heads, head_ranks.size, head_ranks.index).start
        self.repeats = group_repeats(heads, groups, head_ranks.size * mesh.cp.size)
        self.splits_groups = groups % head_ranks.size == 0
        kept = share(groups * self.repeats, head_ranks.size, head_ranks.index)
        self.first_kept = 0 if self.splits_groups else kept.start
        self.kept = len(kept)

    def _groups_of_local_heads(self, grouped: Tensor, axis: int) -> Tensor:
        if self.repeats == 1:
            return grouped
        return grouped.repeat_interleave(self.repeats, axis).narrow(axis, self.first_kept, self.kept)

    def to_heads(self, by_head: tuple[Tensor, ...], by_group: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        values = (*by_head, *(self._groups_of_local_heads(value, 1) for value in by_group))
        if not self.cp:
            return values
        # Each becomes [context ranks, tokens, that rank's channels], and all travel in one message.
        by_rank = [value.flatten(1).unflatten(1, (self.cp_size, -1)).transpose(0, 1) for value in values]
        whole_pack = collectives.all_to_all(torch.cat(by_rank, dim=2), self.cp).flatten(0, 1)
        pieces = whole_pack.split([value.shape[2] for value in by_rank], dim=1)
        return tuple(piece.unflatten(1, (-1, value.shape[2])) for piece, value in zip(pieces, values, strict=True))

    def to_sequence(self, attended: Tensor) -> Tensor:
        if not self.cp:
            return attended
        by_rank = attended.unflatten(0, (self.cp_size, -1))
        return collectives.all_to_all(by_rank, self.cp).transpose(0, 1).flatten(1, 2)

    def local_heads(self, weight: Tensor) -> Tensor:
        return weight.unflatten(0, (self.cp_size, -1))[self.cp_index]

    def local_groups(self, weight: Tensor) -> Tensor:
        return self.local_heads(self._groups_of_local_heads(weight, 0))

    def gated_norm(self, y: Tensor, gate: Tensor, gain: Tensor, width: int, eps: float) -> Tensor:
        """Where the channels that are normalised together lie on several ranks, these sum their squares."""
        _, local_heads, head_dim = y.shape
        if local_heads * head_dim % width == 0 or not self.tp:
            return super().gated_norm(y, gate, gain, width, eps)
        gated = y.float() * F.silu(gate.float()).view(y.shape)
        later_heads = self.heads - self.first_head - local_heads
        local_squares = F.pad(gated.square().sum(dim=2), (self.first_head, later_heads))
        squares = collectives.all_reduce(local_squares, self.tp)  # [tokens, heads]
        heads_per_norm = width // head_dim
        variance = squares.unflatten(1, (-1, heads_per_norm)).sum(dim=2) / width
        scale = torch.rsqrt(variance + eps).repeat_interleave(heads_per_norm, dim=1)
        local_scale = scale.narrow(1, self.first_head, local_heads)
        return gain * (gated * local_scale[:, :, None]).flatten(1).to(y.dtype)

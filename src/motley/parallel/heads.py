"""Tensor and context parallelism for attention and Mamba, which both have heads that share groups.

Within such a block a rank holds its context rank's rows for its own heads. It trades them for the whole pack on fewer
heads, so documents, windows and the scan's state need no special case.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.models.parallel_hooks import ParallelHooks
from motley.parallel import collectives
from motley.parallel.groups import Group
from motley.parallel.mesh import Mesh
from motley.schedule.topology import share


def named(group: Group) -> str | None:
    return collectives.name_of(group) if group.size > 1 else None


def group_repeats(heads: int, groups: int, ranks: int) -> int:
    """How often each group must stand for the ranks to get equally many."""
    return heads // groups // math.gcd(heads // groups, heads // ranks)


class SequenceParallelHooks(ParallelHooks):
    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.tp = mesh, named(mesh.tp)

    def gather(self, hidden: Tensor) -> Tensor:
        return collectives.all_gather(hidden, self.tp) if self.tp else hidden

    def scatter(self, partial: Tensor) -> Tensor:
        return collectives.reduce_scatter(partial, self.tp) if self.tp else partial


class ReplicatedBlockHooks(ParallelHooks):
    """After a block that every tensor rank has computed whole."""

    def __init__(self, tp: Group) -> None:
        self.size, self.index = tp.size, tp.index

    def scatter(self, partial: Tensor) -> Tensor:
        return partial.unflatten(0, (self.size, -1))[self.index]


class HeadParallelHooks(SequenceParallelHooks):
    """Groups (key/value heads, or Mamba's B and C) are repeated until they divide among the ranks. Where they don't
    divide among the tensor ranks to begin with, each projects them all and keeps those that its heads need.
    """

    def __init__(self, mesh: Mesh, split: Group, heads: int, groups: int) -> None:
        """`split` are the tensor ranks that share out the heads: all, or this one alone."""
        super().__init__(mesh)
        self.cp, self.cp_size, self.cp_index = named(mesh.cp), mesh.cp.size, mesh.cp.index
        self.heads, self.first_head = heads, share(heads, split.size, split.index).start
        self.repeats = group_repeats(heads, groups, split.size * mesh.cp.size)
        self.splits_groups = groups % split.size == 0
        kept = share(groups * self.repeats, split.size, split.index)
        self.first_kept, self.kept = (0 if self.splits_groups else kept.start), len(kept)

    def _needed(self, grouped: Tensor, axis: int) -> Tensor:
        if self.repeats == 1:
            return grouped
        return grouped.repeat_interleave(self.repeats, axis).narrow(axis, self.first_kept, self.kept)

    def to_heads(self, by_head: tuple[Tensor, ...], by_group: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        values = (*by_head, *(self._needed(value, 1) for value in by_group))
        if not self.cp:
            return values
        by_rank = [value.flatten(1).unflatten(1, (self.cp_size, -1)).transpose(0, 1) for value in values]
        traded = collectives.all_to_all(torch.cat(by_rank, dim=2), self.cp).flatten(0, 1)
        pieces = traded.split([value.shape[2] for value in by_rank], dim=1)
        return tuple(piece.unflatten(1, (-1, value.shape[2])) for piece, value in zip(pieces, values, strict=True))

    def to_sequence(self, attended: Tensor) -> Tensor:
        if not self.cp:
            return attended
        return collectives.all_to_all(attended.unflatten(0, (self.cp_size, -1)), self.cp).transpose(0, 1).flatten(1, 2)

    def local_heads(self, weight: Tensor) -> Tensor:
        return weight.unflatten(0, (self.cp_size, -1))[self.cp_index]

    def local_groups(self, weight: Tensor) -> Tensor:
        return self.local_heads(self._needed(weight, 0))

    def gated_norm(self, y: Tensor, gate: Tensor, gain: Tensor, width: int, eps: float) -> Tensor:
        """Where the channels that are normalised together lie on several ranks, these sum their squares."""
        (own, head_dim), first = y.shape[1:], self.first_head
        if own * head_dim % width == 0 or not self.tp:
            return super().gated_norm(y, gate, gain, width, eps)
        gated = y.float() * F.silu(gate.float()).view(y.shape)
        squares = collectives.all_reduce(F.pad(gated.square().sum(dim=2), (first, self.heads - first - own)), self.tp)
        variance = squares.unflatten(1, (-1, width // head_dim)).sum(dim=2) / width
        scale = torch.rsqrt(variance + eps).repeat_interleave(width // head_dim, dim=1).narrow(1, first, own)
        return gain * (gated * scale[:, :, None]).flatten(1).to(y.dtype)

"""One rank's groups within a module."""

import math
from dataclasses import dataclass

import numpy as np

from motley.parallel.groups import Group, GroupFactory
from motley.schedule.topology import Grid, MeshCoord


@dataclass(frozen=True)
class FsdpGroups:
    """The ranks that hold the same weights: `shard` share out one copy, and `copies` hold the same piece."""

    shard: Group
    copies: Group
    first_copy: bool
    connected: bool  # FSDP manages these weights

    def rows(self, total: int) -> slice:
        """This rank's part of a weight's first axis, as FSDP cuts it."""
        rows_each = math.ceil(total / self.shard.size)
        start = self.shard.index * rows_each
        return slice(min(start, total), min(start + rows_each, total))


@dataclass(frozen=True)
class Mesh:
    grid: Grid
    coord: MeshCoord
    tp: Group
    cp: Group
    ep: Group
    slices: Group  # the cp × tp ranks that share a pack
    weights: FsdpGroups
    experts: FsdpGroups  # over all ranks of the stage that have the same experts
    stage: Group
    links: tuple[Group, ...]  # from each place in the pipeline to the next; with interleaving, in a ring
    ends: Group  # the first and last stages, which share tied embeddings
    alone: Group


@dataclass(frozen=True)
class Needs:
    """Only groups that will be used are made."""

    trains: bool
    projector: bool = False
    tied: bool = False
    experts: bool = False


def connect(grid: Grid, factory: GroupFactory, needs: Needs) -> Mesh | None:
    """Every rank calls this for every module. None outside the module."""
    ranks = grid.array()  # [pp, dp, cp, tp]
    stages = ranks.reshape(grid.pp, -1)
    pipelines = stages.T

    tp = factory.group(ranks.reshape(-1, grid.tp))
    cp = factory.group(ranks.swapaxes(2, 3).reshape(-1, grid.cp), for_all_to_all=True)
    ep = factory.group(ranks.reshape(-1, grid.ep), for_all_to_all=True)
    slices = factory.group(ranks.reshape(-1, grid.slices) if needs.experts else [])

    by_tensor_rank = ranks.transpose(0, 3, 1, 2).reshape(-1, grid.replicate, grid.shards)
    weights = _fsdp_groups(by_tensor_rank, factory, used=grid.uses_fsdp(needs.trains, needs.experts))
    by_expert_rank = ranks.reshape(grid.pp, -1, grid.ep).swapaxes(1, 2)
    by_expert_rank = by_expert_rank.reshape(-1, grid.expert_copies, grid.expert_shards)
    experts = _fsdp_groups(by_expert_rank, factory, used=grid.spreads_experts(needs.experts))

    stage = factory.group(stages if needs.projector or needs.experts else [])
    links = []
    for place in range(min(grid.pp, grid.stages - 1)):
        neighbours = sorted([place, (place + 1) % grid.pp])
        links.append(factory.group(pipelines[:, neighbours], for_all_to_all=True))
    ends = factory.group(pipelines[:, [0, -1]] if needs.tied and grid.pp > 1 else [])

    coord = grid.coord(factory.everyone.index)
    if coord is None or weights is None or experts is None:
        return None
    return Mesh(grid, coord, tp, cp, ep, slices, weights, experts, stage, tuple(links), ends, alone=factory.group([]))


def _fsdp_groups(ranks: np.ndarray, factory: GroupFactory, used: bool) -> FsdpGroups | None:
    """`ranks` is [sets of weights, copies, shards]. None if this rank is not among them."""
    _, copy_count, shard_count = ranks.shape
    shard = factory.group(ranks.reshape(-1, shard_count) if used else [])
    copies = factory.group(ranks.swapaxes(1, 2).reshape(-1, copy_count) if used else [])
    for _, copy, _ in np.argwhere(ranks == factory.everyone.index):
        return FsdpGroups(shard, copies, first_copy=bool(copy == 0), connected=used)
    return None

"""One rank's groups within a module."""

from dataclasses import dataclass

import torch
from torch.distributed.device_mesh import DeviceMesh

from motley.parallel.groups import Connector, Group
from motley.schedule.topology import Grid, Seat


@dataclass(frozen=True)
class Mesh:
    grid: Grid
    seat: Seat
    tp: Group
    cp: Group
    shard: Group  # a weight is spread over these ranks,
    copies: Group  # and each piece is held by all of these
    stage: Group  # all ranks of this stage
    previous: Group  # this rank and its neighbour in the pipeline, the earlier stage first
    following: Group
    ends: Group  # the first and last stages, which share tied embeddings
    alone: Group

    def for_fsdp(self, device: torch.device) -> DeviceMesh:
        assert self.shard.handle is not None
        if self.copies.handle is None:
            return DeviceMesh.from_group(self.shard.handle, device.type, mesh_dim_names=("shard",))
        ranks = self.grid.array()[self.seat.stage, :, :, self.seat.tp].reshape(self.copies.size, self.shard.size)
        groups = [self.copies.handle, self.shard.handle]
        return DeviceMesh.from_group(groups, device.type, ranks.tolist(), mesh_dim_names=("replicate", "shard"))


def connect(grid: Grid, connector: Connector, sharded: bool, whole_stage: bool, tied: bool) -> Mesh | None:
    """Every rank calls this for every module. Only groups that will be used are made. None outside the module."""
    ranks = grid.array()  # [pp, dp, cp, tp]
    fsdp = ranks.transpose(0, 3, 1, 2).reshape(-1, grid.replicate, grid.shards)
    columns = ranks.reshape(grid.pp, -1).T  # a pipeline each

    tp = connector.group(ranks.reshape(-1, grid.tp))
    cp = connector.group(ranks.swapaxes(2, 3).reshape(-1, grid.cp), trades=True)
    shard = connector.group(fsdp.reshape(-1, grid.shards) if sharded else [], even_alone=True)
    copies = connector.group(fsdp.swapaxes(1, 2).reshape(-1, grid.replicate) if sharded else [])
    stage = connector.group(columns.T if whole_stage else [])
    links = [connector.group(columns[:, first : first + 2], trades=True) for first in range(grid.pp - 1)]
    ends = connector.group(columns[:, [0, -1]] if tied and grid.pp > 1 else [])

    if (seat := grid.seat(connector.rank)) is None:
        return None
    alone = connector.group([])
    previous, following = [alone, *links][seat.stage], [*links, alone][seat.stage]
    return Mesh(grid, seat, tp, cp, shard, copies, stage, previous, following, ends, alone)

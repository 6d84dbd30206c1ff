"""Weights cut over the ranks of tensor or expert parallelism. The pieces are plain tensors."""

from typing import NamedTuple

import torch
from torch import nn

from motley.models.linear import Linear
from motley.models.parallel_hooks import ParallelHooks
from motley.parallel.groups import Group
from motley.schedule.topology import share


class Shard(NamedTuple):
    axis: int
    start: int


Shards = dict[nn.Parameter, Shard]  # whatever is not here is held whole by every rank of the group


def cut(owner: nn.Module, name: str, axis: int, group: Group) -> Shards:
    """Put this rank's piece in place of a parameter on the meta device, if the owner has it."""
    if (whole := getattr(owner, name, None)) is None:
        return {}
    mine, shape = share(whole.shape[axis], group.size, group.index), list(whole.shape)
    shape[axis] = len(mine)
    piece = nn.Parameter(torch.empty(shape, device="meta"), whole.requires_grad)
    setattr(owner, name, piece)
    return {piece: Shard(axis, mine.start)}


def by_outputs(linear: nn.Module, group: Group) -> Shards:
    return cut(linear, "weight", 0, group) | cut(linear, "bias", 0, group) | cut(linear, "lora_b", 0, group)


def by_inputs(linear: Linear, group: Group, hooks: ParallelHooks) -> Shards:
    linear.hooks, linear.adds_bias = hooks, group.index == 0
    return cut(linear, "weight", 1, group) | cut(linear, "lora_a", 1, group)

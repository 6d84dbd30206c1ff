"""Weights cut over the ranks of tensor or expert parallelism. The pieces are plain tensors."""

from typing import NamedTuple

import torch
from torch import nn

from motley.models.linear import Linear
from motley.models.parallel_hooks import ParallelHooks
from motley.parallel.groups import Group
from motley.schedule.topology import share


class Shard(NamedTuple):
    """Where a rank's piece begins in the whole weight."""

    axis: int
    start: int


Shards = dict[nn.Parameter, Shard]  # whatever is not here is held whole by every rank of the group


def shard_parameter(owner: nn.Module, name: str, axis: int, group: Group) -> Shards:
    """Put this rank's piece in place of a parameter on the meta device, if the owner has it."""
    whole = getattr(owner, name, None)
    if whole is None:
        return {}
    local = share(whole.shape[axis], group.size, group.index)
    shape = list(whole.shape)
    shape[axis] = len(local)
    piece = nn.Parameter(torch.empty(shape, device="meta"), whole.requires_grad)
    setattr(owner, name, piece)
    return {piece: Shard(axis, local.start)}


def column_parallel(linear: nn.Module, group: Group) -> Shards:
    """Each rank computes some of the outputs."""
    shards: Shards = {}
    for name in ("weight", "bias", "lora_b"):
        shards |= shard_parameter(linear, name, 0, group)
    return shards


def row_parallel(linear: Linear, group: Group, hooks: ParallelHooks) -> Shards:
    """Each rank takes some of the inputs, and `hooks` sum the partial results."""
    linear.hooks = hooks
    linear.adds_bias = group.index == 0
    return shard_parameter(linear, "weight", 1, group) | shard_parameter(linear, "lora_a", 1, group)

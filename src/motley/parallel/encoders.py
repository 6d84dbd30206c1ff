"""Tensor parallelism for encoders. Every rank of the group holds all rows between blocks."""

import re

from torch import Tensor

from motley.models.encoders.layered import Layered, LayeredBlueprint
from motley.models.linear import adopt_linears
from motley.models.parallel_hooks import ParallelHooks
from motley.parallel import collectives
from motley.parallel.groups import Group
from motley.parallel.shards import Shards, by_inputs, by_outputs

HEAD_COUNTS = {"all_head_size", "num_attention_heads", "num_heads"}  # of attention that is not told by its projections


class AllReduceHooks(ParallelHooks):
    def __init__(self, group: Group) -> None:
        self.group, self.name = group, collectives.name_of(group)

    def scatter(self, partial: Tensor) -> Tensor:
        return collectives.all_reduce(partial, self.name)


def shard_tower(tower: Layered, blueprint: LayeredBlueprint, group: Group) -> Shards:
    shards: Shards = {}
    hooks, family = AllReduceHooks(group), blueprint.family
    for layer in tower.blocks():
        for name, linear in adopt_linears(layer).items():
            if re.search(family.by_outputs, stable := f".{blueprint.stable_name(name)}"):
                shards |= by_outputs(linear, group)
            elif re.search(family.by_inputs, stable):
                shards |= by_inputs(linear, group, hooks)
        for module in layer.modules():
            for field in vars(module).keys() & HEAD_COUNTS:
                setattr(module, field, getattr(module, field) // group.size)
    return shards

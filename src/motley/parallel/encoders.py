"""Tensor parallelism for encoders. Every rank of the group holds all rows between blocks."""

import re

from torch import Tensor

from motley.models.blueprint import Network
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.linear import adopt_linears
from motley.models.parallel_hooks import ParallelHooks
from motley.parallel import collectives
from motley.parallel.groups import Group
from motley.parallel.shards import Shards, column_parallel, row_parallel

HEAD_COUNTS = {"all_head_size", "num_attention_heads", "num_heads"}  # attributes of transformers' attention


class AllReduceHooks(ParallelHooks):
    def __init__(self, group: Group) -> None:
        self.group = group  # its name is valid only while it lives
        self.name = collectives.name_of(group)

    def scatter(self, partial: Tensor) -> Tensor:
        return collectives.all_reduce(partial, self.name)


def shard_tower(tower: Network, blueprint: EncoderBlueprint, group: Group) -> Shards:
    plan = blueprint.tensor_parallel_plan()
    assert plan is not None
    shards: Shards = {}
    hooks = AllReduceHooks(group)
    for layer in tower.blocks():
        for name, linear in adopt_linears(layer).items():
            stable_name = f".{blueprint.stable_name(name)}"
            if re.search(plan.column_parallel, stable_name):
                shards |= column_parallel(linear, group)
            elif re.search(plan.row_parallel, stable_name):
                shards |= row_parallel(linear, group, hooks)
        for module in layer.modules():
            for field in vars(module).keys() & HEAD_COUNTS:
                setattr(module, field, getattr(module, field) // group.size)
    return shards

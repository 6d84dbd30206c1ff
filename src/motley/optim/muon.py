"""Muon: Nesterov momentum, orthogonalised matrix by matrix. All weights but the layers' matrices take AdamW."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from motley.kernels.muon import apply_update, nesterov_direction
from motley.optim.adamw import AdamW
from motley.optim.dealing import Block, Stack, deal
from motley.optim.exchange import Exchange
from motley.optim.newton_schulz import orthogonalise
from motley.optim.rule import Peers, RuleState, TrainedWeight, UpdateRule
from motley.recipe import Train

ADAMW_RMS = 0.2  # the usual root mean square of AdamW's update, over the learning rate
MOMENTUM = "muon_momentum"  # in checkpoints


class Muon(UpdateRule):
    def __init__(
        self,
        weights: Sequence[TrainedWeight],
        settings: Train,
        matrices: Mapping[str, int],
        dtype: torch.dtype,
        peers: Peers,
    ) -> None:
        """`matrices` says by name how many a weight stacks. They are orthogonalised in `dtype`. All peers call this."""
        self._settings = settings
        self.dtype = dtype
        self._adamw = AdamW([weight for weight in weights if weight.name not in matrices], settings)
        self._shards = {weight.name: _Shard(weight) for weight in weights if weight.name in matrices}

        blocks_by_rank = peers.gather({name: shard.block for name, shard in self._shards.items()})
        stacks = []
        for name, shard in self._shards.items():
            *outer, columns = shard.weight.shape
            matrix_shape = (math.prod(outer) // matrices[name], columns)
            stacks.append(Stack(name, matrices[name], matrix_shape, [blocks[name] for blocks in blocks_by_rank]))
        self._exchanges = [Exchange(batches, peers) for batches in deal(stacks)]

    def state(self, weight: TrainedWeight) -> RuleState:
        if weight.name not in self._shards:
            return self._adamw.state(weight)
        return RuleState(sharded={MOMENTUM: self._shards[weight.name].momentum}, scalars={})

    def update(self, lr: float, clip_divisor: Tensor, skip: Tensor) -> None:
        self._adamw.update(lr, clip_divisor, skip)
        # A skipped step does all the same work, and stores nothing. So the host need not know of it.
        decay_factor = 1 - lr * self._settings.weight_decay
        for exchange in self._exchanges:
            held = [(self._shards[each.name], each.block) for each in exchange.held]
            directions = [self._direction(shard, block, clip_divisor, skip) for shard, block in held]
            batch = exchange.gather(directions, self.dtype, skip.device)
            del directions
            updates = exchange.scatter(orthogonalise(batch))
            # An orthogonal matrix's root mean square is 1 over the root of its longer side.
            step_size = lr * ADAMW_RMS * math.sqrt(max(exchange.matrix_shape))
            for (shard, block), update in zip(held, updates, strict=True):
                value = shard.cut(shard.weight.value(), block)
                rounded = shard.weight.rounded()
                bf16_copy = None if rounded is None else shard.cut(rounded, block)
                apply_update(value, bf16_copy, update, decay_factor, step_size, skip)

    def _direction(self, shard: "_Shard", block: Block, clip_divisor: Tensor, skip: Tensor) -> Tensor:
        gradient = shard.cut(shard.weight.gradient_as_held(), block)
        momentum = shard.cut(shard.momentum, block)
        return nesterov_direction(gradient, momentum, self._settings.momentum, clip_divisor, skip, self.dtype)


class _Shard:
    """This rank's shard of a weight, as a block of a stack of matrices."""

    def __init__(self, weight: TrainedWeight) -> None:
        self.weight = weight
        self.momentum = torch.zeros_like(weight.value())
        first, *_, last = weight.box
        inner_rows = math.prod(weight.shape[1:-1])  # transformers' experts have a third axis, and are cut by the first
        self.block = Block(range(first.start * inner_rows, first.stop * inner_rows), range(last.start, last.stop))

    def cut(self, tensor: Tensor, block: Block) -> Tensor:
        """A view of a block, in a tensor that has the shard's shape."""
        rows, columns = self.block
        return tensor.view(len(rows), len(columns))[block.place(rows.start, columns.start)]

"""Splitting the decoder. Between blocks, a rank holds one of a pack's `cp × tp` slices."""

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.models.blocks.attention import Attention
from motley.models.blocks.mamba import Mamba
from motley.models.blocks.mlp import Mlp
from motley.models.blocks.moe import Moe
from motley.models.llm.decoder import Decoder
from motley.parallel.experts import ExpertParallelHooks
from motley.parallel.heads import HeadParallelHooks, ReplicatedBlockHooks, SequenceParallelHooks
from motley.parallel.mesh import Mesh
from motley.parallel.shards import Shards, by_inputs, by_outputs, cut
from motley.schedule.topology import share


class VocabParallelHooks(SequenceParallelHooks):
    def __init__(self, mesh: Mesh, vocabulary: int) -> None:
        super().__init__(mesh)
        self.own = share(vocabulary, mesh.tp.size, mesh.tp.index)
        self.widest = len(share(vocabulary, mesh.tp.size, 0))

    def embedding_lookup(self, ids: Tensor, table: Tensor, padding: int | None) -> Tensor:
        local = self.local_targets(ids)
        inside = local.clamp(0, len(self.own) - 1)
        own_padding = padding - self.own.start if padding is not None and padding in self.own else None
        return self.scatter(F.embedding(inside, table, own_padding) * (inside == local)[:, None])

    def local_targets(self, targets: Tensor) -> Tensor:
        return targets - self.own.start

    def widest_vocabulary(self, own: int) -> int:
        return self.widest

    def combine_logits(self, measures: Tensor) -> Tensor:
        log_sums, picked = self.gather(measures[None]).unbind(1)
        return torch.stack([log_sums.logsumexp(dim=0), picked.sum(dim=0)])


def shard_decoder(decoder: Decoder, mesh: Mesh) -> Shards:
    shards: Shards = {}
    decoder.slice = mesh.coord.cp * mesh.grid.tp + mesh.coord.tp
    if mesh.tp.size > 1:
        decoder.hooks = VocabParallelHooks(mesh, decoder.architecture.vocabulary)
        shards |= cut(decoder, "embed", 0, mesh.tp) | cut(decoder, "head", 0, mesh.tp)
    for block in decoder.modules():
        if isinstance(block, Attention | Mamba):
            shards |= _shard_mixer(block, mesh)
        elif isinstance(block, Moe):
            block.hooks = block.router.hooks = ExpertParallelHooks(mesh)
            for name in ("gate", "up", "down"):
                shards |= cut(block.experts, name, 0, mesh.ep)
        elif isinstance(block, Mlp) and mesh.tp.size > 1:
            block.hooks = SequenceParallelHooks(mesh)
            for linear in filter(None, (block.gate, block.up)):
                shards |= by_outputs(linear, mesh.tp)
            shards |= by_inputs(block.down, mesh.tp, block.hooks)
    return shards


def _shard_mixer(block: Attention | Mamba, mesh: Mesh) -> Shards:
    split = mesh.tp if mesh.grid.splits_heads else mesh.alone
    if isinstance(block, Attention):
        groups, by_head, by_group = block.shape.kv_heads, ["q"], ["k", "v"]
    else:
        groups, by_head, by_group = block.shape.groups, ["z", "x", "dt", "conv_x"], ["b", "c", "conv_b", "conv_c"]
    block.hooks = hooks = HeadParallelHooks(mesh, split, block.shape.heads, groups)
    if split.size == 1:
        block.out.hooks = ReplicatedBlockHooks(mesh.tp)
        return {}
    shards = by_inputs(block.out, split, hooks)
    for name in by_head + by_group * hooks.splits_groups:
        shards |= by_outputs(block.get_submodule(name), split)
    for name in ("A_log", "D", "dt_bias", "gain"):
        shards |= cut(block, name, 0, split)
    return shards

"""Splitting the decoder. Between blocks, a rank holds one of a pack's `cp × tp` slices."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from motley.models.blocks.layer import Layer
from motley.models.blocks.shape import BlockShape
from motley.models.blocks.splits import ChannelSplit, ExpertSplit, HeadSplit
from motley.models.linear import Linear
from motley.models.llm.decoder import Decoder
from motley.models.parallel_hooks import ParallelHooks
from motley.parallel.experts import ExpertParallelHooks
from motley.parallel.heads import HeadParallelHooks, ReplicatedBlockHooks, SequenceParallelHooks
from motley.parallel.mesh import Mesh
from motley.parallel.shards import Shards, column_parallel, row_parallel, shard_parameter
from motley.schedule.topology import share


class VocabParallelHooks(SequenceParallelHooks):
    """The embedding and the head, cut by tokens of the vocabulary."""

    def __init__(self, mesh: Mesh, vocabulary: int) -> None:
        super().__init__(mesh)
        self.local_tokens = share(vocabulary, mesh.tp.size, mesh.tp.index)
        self.widest = len(share(vocabulary, mesh.tp.size, 0))

    def embedding_lookup(self, ids: Tensor, table: Tensor, padding: int | None) -> Tensor:
        local_ids = self.local_targets(ids)
        clamped = local_ids.clamp(0, len(self.local_tokens) - 1)
        local_padding = None
        if padding is not None and padding in self.local_tokens:
            local_padding = padding - self.local_tokens.start
        is_local = (clamped == local_ids)[:, None]
        return self.scatter(F.embedding(clamped, table, local_padding) * is_local)

    def local_targets(self, targets: Tensor) -> Tensor:
        return targets - self.local_tokens.start

    def widest_vocabulary(self, local_size: int) -> int:
        return self.widest

    def combine_logits(self, statistics: Tensor) -> Tensor:
        log_sums, target_logits = self.gather(statistics[None]).unbind(1)
        return torch.stack([log_sums.logsumexp(dim=0), target_logits.sum(dim=0)])


def shard_decoder(decoder: Decoder, mesh: Mesh) -> Shards:
    shards: Shards = {}
    decoder.slice_index = mesh.coord.cp * mesh.grid.tp + mesh.coord.tp
    if mesh.tp.size > 1:
        decoder.hooks = VocabParallelHooks(mesh, decoder.architecture.vocabulary)
        shards |= shard_parameter(decoder, "embed", 0, mesh.tp)
        shards |= shard_parameter(decoder, "head", 0, mesh.tp)
    for layer in decoder.blocks():
        assert isinstance(layer, Layer)
        for shape, block in layer.blocks():
            shards |= _shard_block(block, shape, mesh)
    return shards


def _shard_block(block: nn.Module, shape: BlockShape, mesh: Mesh) -> Shards:
    match split := shape.split():
        case HeadSplit():
            return _shard_heads(block, split, mesh)
        case ExpertSplit():
            return _shard_experts(block, split, shape.experts(), mesh)
        case ChannelSplit() if mesh.tp.size > 1:
            return _shard_channels(block, split, mesh)
    return {}  # every rank holds it whole, and runs it on its own slice


def _shard_channels(block: nn.Module, split: ChannelSplit, mesh: Mesh) -> Shards:
    hooks = SequenceParallelHooks(mesh)
    _set_hooks(block, hooks)
    shards: Shards = {}
    for name in split.column_parallel:
        shards |= column_parallel(block.get_submodule(name), mesh.tp)
    return shards | row_parallel(_linear(block, split.row_parallel), mesh.tp, hooks)


def _shard_heads(block: nn.Module, split: HeadSplit, mesh: Mesh) -> Shards:
    head_ranks = mesh.tp if mesh.grid.splits_heads else mesh.alone
    hooks = HeadParallelHooks(mesh, head_ranks, split.heads, split.groups)
    _set_hooks(block, hooks)
    out = _linear(block, split.row_parallel)
    if head_ranks.size == 1:
        out.hooks = ReplicatedBlockHooks(mesh.tp)
        return {}

    shards = row_parallel(out, head_ranks, hooks)
    columns = split.by_head + split.by_group if hooks.splits_groups else split.by_head
    for name in columns:
        shards |= column_parallel(block.get_submodule(name), head_ranks)
    for name in split.parameters_by_head:
        shards |= shard_parameter(block, name, 0, head_ranks)
    return shards


def _shard_experts(block: nn.Module, split: ExpertSplit, count: int, mesh: Mesh) -> Shards:
    hooks = ExpertParallelHooks(mesh, count)
    _set_hooks(block, hooks)
    _set_hooks(block.get_submodule(split.router), hooks)
    experts = block.get_submodule(split.experts)
    shards: Shards = {}
    for name in dict(experts.named_parameters()):
        shards |= shard_parameter(experts, name, 0, mesh.ep)
    return shards


def _set_hooks(module: nn.Module, hooks: ParallelHooks) -> None:
    module.hooks = hooks  # type: ignore[assignment]


def _linear(block: nn.Module, name: str) -> Linear:
    linear = block.get_submodule(name)
    assert isinstance(linear, Linear), f"{name} is row-parallel, so it must be one of Motley's linear layers"
    return linear

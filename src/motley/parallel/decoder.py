"""Tensor, sequence and context parallelism for the decoder.

Between blocks a rank holds one of a pack's `cp × tp` slices. Within a block it holds its context rank's rows for its
own heads or channels. Attention trades those rows for the whole pack on fewer heads, so documents and windows need
no special case.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.models.blocks import Attention, AttentionShape, Mlp
from motley.models.decoder import Decoder
from motley.models.seams import Seams
from motley.parallel import collectives
from motley.parallel.mesh import Mesh
from motley.parallel.splits import Cuts, by_inputs, by_outputs, cut
from motley.schedule.topology import share


class SequenceSeams(Seams):
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.tp = collectives.name_of(mesh.tp) if mesh.tp.size > 1 else None

    def gather(self, hidden: Tensor) -> Tensor:
        return collectives.all_gather(hidden, self.tp) if self.tp else hidden

    def scatter(self, partial: Tensor) -> Tensor:
        return collectives.reduce_scatter(partial, self.tp) if self.tp else partial


class VocabularySeams(SequenceSeams):
    def __init__(self, mesh: Mesh, vocabulary: int) -> None:
        super().__init__(mesh)
        self.own = share(vocabulary, mesh.tp.size, mesh.tp.index)
        self.widest = len(share(vocabulary, mesh.tp.size, 0))

    def look_up(self, ids: Tensor, table: Tensor, padding: int | None) -> Tensor:
        local = self.own_targets(ids)
        inside = local.clamp(0, len(self.own) - 1)
        own_padding = padding - self.own.start if padding is not None and padding in self.own else None
        return self.scatter(F.embedding(inside, table, own_padding) * (inside == local)[:, None])

    def own_targets(self, targets: Tensor) -> Tensor:
        return targets - self.own.start

    def widest_vocabulary(self, own: int) -> int:
        return self.widest

    def combine_logits(self, measures: Tensor) -> Tensor:
        if not measures.numel():
            return measures
        log_sums, picked = self.gather(measures[None]).unbind(1)
        return torch.stack([log_sums.logsumexp(dim=0), picked.sum(dim=0)])


class AttentionSeams(SequenceSeams):
    """Key/value heads are repeated until they divide among the ranks. Where they don't divide among the tensor
    ranks to begin with, each projects them all and keeps those that its queries need.
    """

    def __init__(self, mesh: Mesh, shape: AttentionShape) -> None:
        super().__init__(mesh)
        self.cp, self.cp_size = collectives.name_of(mesh.cp) if mesh.cp.size > 1 else None, mesh.cp.size
        group = shape.heads // shape.kv_heads
        self.repeats = group // math.gcd(group, shape.heads // mesh.grid.slices)
        self.splits_kv = shape.kv_heads % mesh.tp.size == 0
        kept = share(shape.kv_heads * self.repeats, mesh.tp.size, mesh.tp.index)
        self.first_kept, self.kept = (0 if self.splits_kv else kept.start), len(kept)

    def to_heads(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.repeats > 1:
            k, v = (x.repeat_interleave(self.repeats, 1).narrow(1, self.first_kept, self.kept) for x in (k, v))
        if self.cp:
            by_rank = [
                x.unflatten(1, (self.cp_size, -1)).transpose(0, 1) for x in (q, k, v)
            ]  # [cp, tokens, heads, dim]
            traded = collectives.all_to_all(torch.cat(by_rank, dim=2), self.cp).flatten(0, 1)
            q, k, v = traded.split([x.shape[2] for x in by_rank], dim=1)
        return q.contiguous(), k.contiguous(), v.contiguous()

    def to_sequence(self, attended: Tensor) -> Tensor:
        if not self.cp:
            return attended
        return collectives.all_to_all(attended.unflatten(0, (self.cp_size, -1)), self.cp).transpose(0, 1).flatten(1, 2)


def shard_decoder(decoder: Decoder, mesh: Mesh) -> Cuts:
    cuts: Cuts = {}
    tp = mesh.tp
    if tp.size > 1:
        decoder.seams = VocabularySeams(mesh, decoder.architecture.vocabulary)
        cuts |= cut(decoder, "embed", 0, tp) | cut(decoder, "head", 0, tp)
    for block in decoder.modules():
        if isinstance(block, Attention):
            block.seams = seams = AttentionSeams(mesh, block.shape)
            first, last = [block.q, block.k, block.v] if seams.splits_kv else [block.q], block.out
        elif isinstance(block, Mlp):
            block.seams = SequenceSeams(mesh)
            first, last = [block.gate, block.up], block.down
        else:
            continue
        if tp.size > 1:
            for linear in first:
                cuts |= by_outputs(linear, tp)
            cuts |= by_inputs(last, tp, block.seams)
    return cuts

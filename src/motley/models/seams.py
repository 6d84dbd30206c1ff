"""The places where a sharded model talks to other ranks. On one rank all are the identity."""

import torch
from torch import Tensor


class Seams:
    def gather(self, hidden: Tensor) -> Tensor:
        """Before a block's first projections: the rows that sequence parallelism has spread."""
        return hidden

    def scatter(self, partial: Tensor) -> Tensor:
        """After a block's last projection: the sum of the ranks' partial results."""
        return partial

    def to_heads(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Before attention: the whole pack for some heads, in place of some of the pack for more heads."""
        return q, k, v

    def to_sequence(self, attended: Tensor) -> Tensor:
        return attended

    def look_up(self, ids: Tensor, table: Tensor, padding: int | None) -> Tensor:
        return torch.nn.functional.embedding(ids, table, padding)

    def own_targets(self, targets: Tensor) -> Tensor:
        """Token ids counted from the start of this rank's part of the vocabulary."""
        return targets

    def widest_vocabulary(self, own: int) -> int:
        return own

    def combine_logits(self, measures: Tensor) -> Tensor:
        """See `kernels.loss.Combine`."""
        return measures

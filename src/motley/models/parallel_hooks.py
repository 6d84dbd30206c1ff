"""The places where a sharded model talks to other ranks. On one rank all are the identity."""

from collections.abc import Callable, Sequence

from torch import Tensor

from motley.kernels.main_grad.embedding import embedding_lookup
from motley.kernels.mamba.gated_norm import gated_norm
from motley.kernels.moe.experts import ExpertMlps
from motley.recipe.schema import Recompute


class ParallelHooks:
    splits_rows = False  # sequence parallelism: between blocks, the tensor ranks share a pack's rows out
    overlaps_matmuls = False  # it has `gather_and_project` and `project_and_scatter`
    exchanges_rows = False  # expert parallelism: rows travel to their experts

    def gather(self, hidden: Tensor) -> Tensor:
        """Before a block's first projections: the rows that sequence parallelism has spread."""
        return hidden

    def scatter(self, partial: Tensor) -> Tensor:
        """After a block's last projection: the sum of the ranks' partial results."""
        return partial

    def gather_and_project(self, hidden: Tensor, weights: Sequence[Tensor], anchor: Tensor | None) -> Sequence[Tensor]:
        """`gather`, and a matmul with each of these weights, side by side in time."""
        raise NotImplementedError

    def project_and_scatter(self, x: Tensor, weight: Tensor, anchor: Tensor | None) -> Tensor:
        """A matmul and `scatter`, side by side in time."""
        raise NotImplementedError

    def to_heads(self, by_head: tuple[Tensor, ...], by_group: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Before attention or a scan: the whole pack for some heads, in place of some of the pack for more heads.

        All are [tokens, heads or groups, channels].
        """
        return *by_head, *by_group

    def to_sequence(self, attended: Tensor) -> Tensor:
        """The inverse of `to_heads`, for the result."""
        return attended

    def local_heads(self, weight: Tensor) -> Tensor:
        """Of a weight whose first axis is by head, the part for the heads that `to_heads` gives."""
        return weight

    def local_groups(self, weight: Tensor) -> Tensor:
        """The same for a weight whose first axis is by group."""
        return weight

    def gated_norm(self, y: Tensor, gate: Tensor, gain: Tensor, width: int, eps: float) -> Tensor:
        """`y` is [tokens, heads, head_dim]; the gate and the result are [tokens, channels]."""
        return gated_norm(y.flatten(1), gate, gain, width, eps)

    def start_experts(
        self, mlps: ExpertMlps, rows: Tensor, choices: Tensor, weights: Tensor, recompute: Recompute
    ) -> Callable[[], Tensor]:
        """Only if `exchanges_rows`. Returns a function that awaits each row's weighted sum of its experts' results."""
        raise NotImplementedError

    def sum_over_slices(self, counts: Tensor) -> Tensor:
        """Over the ranks that share a pack. It has no gradient."""
        return counts

    def embedding_lookup(self, ids: Tensor, table: Tensor, padding: int | None) -> Tensor:
        return embedding_lookup(ids, table, padding)

    def local_targets(self, targets: Tensor) -> Tensor:
        """Token ids counted from the start of this rank's part of the vocabulary."""
        return targets

    def widest_vocabulary(self, local_size: int) -> int:
        """The size of the largest part of the vocabulary that any tensor rank has."""
        return local_size

    def combine_logits(self, statistics: Tensor) -> Tensor:
        """See `kernels.loss.Combine`."""
        return statistics

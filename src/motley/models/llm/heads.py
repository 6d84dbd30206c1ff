"""The two heads that an objective may be given: the decoder's, and that of a model which transformers runs."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from motley.kernels.documents import to_device
from motley.kernels.loss import head_loss
from motley.kernels.loss.log_probs import head_log_probs, head_top
from motley.models.llm.inputs import Targets
from motley.models.parallel_hooks import ParallelHooks
from motley.objectives.objective import TokenLoss


@dataclass(frozen=True)
class _Sums:
    """What both heads do alike. Sums are in float64, so that the order of their terms cannot show."""

    targets: Targets

    @property
    def values(self) -> Mapping[str, Tensor]:
        return self.targets.values

    def per_sequence(self, values: Tensor) -> Tensor:
        sequences = self.targets.sequences
        ends = to_device(sequences.ends, values.device)
        sequence_of_token = torch.bucketize(self.targets.rows + sequences.first_row, ends, right=True)
        sums = values.new_zeros(len(ends) + 1, dtype=torch.float64)  # one more, so that no collective is empty
        sums = sums.index_add(0, sequence_of_token, values.double())
        return sequences.sum_over_ranks(sums)[:-1].float()

    def token_share(self, values: Tensor) -> Tensor:
        return (values.sum(dtype=torch.float64) * self.targets.scale).float()

    def sequence_share(self, values: Tensor) -> Tensor:
        """Every context rank has these same values, so each counts its part of them."""
        return self.token_share(values) / self.targets.sequences.ranks

    def log(self, name: str, value: Tensor) -> None:
        self.targets.logged[name] = value.detach()


@dataclass(frozen=True)
class FusedHead(_Sums):
    """It never holds all logits, and its weight may be one tensor rank's part of the vocabulary."""

    hidden: Tensor  # [supervised, width], after the final norm
    weight: Tensor  # [vocabulary, width]
    hooks: ParallelHooks

    @property
    def _widest(self) -> int:
        return self.hooks.widest_vocabulary(len(self.weight))

    def token_loss(self, loss_of: TokenLoss) -> Tensor:
        local_ids = self.hooks.local_targets(self.targets.ids)
        combine = self.hooks.combine_logits
        return head_loss(self.hidden, self.weight, local_ids, self.targets.scale, combine, self._widest, loss_of)

    def logprobs(self, ids: Tensor | None = None) -> Tensor:
        local_ids = self.hooks.local_targets(self.targets.ids if ids is None else ids)
        return head_log_probs(self.hidden, self.weight, local_ids, self.hooks.combine_logits, self._widest)

    def top(self, k: int) -> tuple[Tensor, Tensor]:
        """The best of every tensor rank's best."""
        log_probs, local_ids = head_top(self.hidden, self.weight, k, self.hooks.combine_logits, self._widest)
        ids = local_ids - self.hooks.local_targets(local_ids.new_zeros(()))
        log_probs, ids = (torch.cat(self.hooks.gather(local[None]).unbind(), dim=1) for local in (log_probs, ids))
        best = log_probs.topk(k)
        return best.values, ids.gather(1, best.indices)


@dataclass(frozen=True)
class LogitsHead(_Sums):
    logits: Tensor  # [supervised, vocabulary]

    def token_loss(self, loss_of: TokenLoss) -> Tensor:
        log_probs = self.logprobs()
        return loss_of(log_probs, slice(0, len(log_probs))).sum() * self.targets.scale

    def logprobs(self, ids: Tensor | None = None) -> Tensor:
        if ids is None:
            return -F.cross_entropy(self.logits.float(), self.targets.ids, reduction="none")
        return self.logits.float().log_softmax(dim=1).gather(1, ids)

    def top(self, k: int) -> tuple[Tensor, Tensor]:
        best = self.logits.detach().float().log_softmax(dim=1).topk(k)
        return best.values, best.indices

"""The two heads that an objective may be given: the decoder's, and that of a model which transformers runs."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from motley.kernels.loss import head_loss
from motley.models.llm.inputs import Targets
from motley.models.parallel_hooks import ParallelHooks
from motley.objectives.objective import TokenLoss


@dataclass(frozen=True)
class FusedHead:
    """It never holds all logits, and its weight may be one tensor rank's part of the vocabulary."""

    hidden: Tensor  # [supervised, width], after the final norm
    weight: Tensor  # [vocabulary, width]
    targets: Targets
    hooks: ParallelHooks

    def token_loss(self, loss_of: TokenLoss) -> Tensor:
        hooks = self.hooks
        local_ids = hooks.local_targets(self.targets.ids)
        widest = hooks.widest_vocabulary(len(self.weight))
        return head_loss(self.hidden, self.weight, local_ids, self.targets.scale, hooks.combine_logits, widest, loss_of)


@dataclass(frozen=True)
class LogitsHead:
    logits: Tensor  # [supervised, vocabulary]
    targets: Targets

    def token_loss(self, loss_of: TokenLoss) -> Tensor:
        log_probs = -F.cross_entropy(self.logits.float(), self.targets.ids, reduction="none")
        return loss_of(log_probs, slice(0, len(log_probs))).sum() * self.targets.scale

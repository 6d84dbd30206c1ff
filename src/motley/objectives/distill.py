"""Distillation from a teacher's stored top k, mixed with cross-entropy on the data's own tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from motley.objectives.objective import Head, Objective
from motley.objectives.scoring import TOKENS, TOP_IDS, TOP_LOGPROBS


@dataclass
class Distill(Objective):
    """The divergence is KL(teacher ‖ student), with the teacher's top k scaled to a sum of 1."""

    weight: float = 0.5

    metrics = ("divergence", "cross_entropy")

    def loss(self, head: Head) -> Tensor:
        ids = torch.cat([head.values[TOKENS][:, None], head.values[TOP_IDS]], dim=1)
        logprobs = head.logprobs(ids)  # [tokens, 1 + k]
        teacher = head.values[TOP_LOGPROBS].log_softmax(dim=1)
        divergence = head.token_share((teacher.exp() * (teacher - logprobs[:, 1:])).sum(dim=1))
        cross_entropy = head.token_share(-logprobs[:, 0])
        head.log("divergence", divergence)
        head.log("cross_entropy", cross_entropy)
        return self.weight * divergence + (1 - self.weight) * cross_entropy

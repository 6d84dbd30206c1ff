"""Group relative policy optimization (Shao et al., 2024): PPO's clipped loss, as a mean over the step's tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from motley.objectives.objective import Head, Objective

ADVANTAGE = "advantage"
SAMPLER_LOGPROBS = "logprobs"


@dataclass
class Grpo(Objective):
    clip_low: float = 0.2
    clip_high: float = 0.2

    columns = (ADVANTAGE, SAMPLER_LOGPROBS)
    metrics = ("clipped_share",)

    def loss(self, head: Head) -> Tensor:
        advantages = head.values[ADVANTAGE]
        is_clipped = torch.zeros_like(advantages, dtype=torch.bool)

        def clipped_loss(logprobs: Tensor, rows: slice) -> Tensor:
            ratios = torch.exp(logprobs - head.values[SAMPLER_LOGPROBS][rows])
            gains = ratios * advantages[rows]
            clipped_gains = ratios.clamp(1 - self.clip_low, 1 + self.clip_high) * advantages[rows]
            is_clipped[rows] = clipped_gains < gains
            return -torch.minimum(gains, clipped_gains)

        loss = head.token_loss(clipped_loss)
        head.log("clipped_share", head.token_share(is_clipped))
        return loss

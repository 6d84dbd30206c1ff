"""Seeded sampling, as noise on the logits: the largest of the noisy logits is a draw (the Gumbel-max trick).

So every greedy decoder can sample. Each prompt has a generator of its own, so no other in its batch affects it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    temperature: float  # above 0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0


class Sampler:
    """The draws for one batch of prompts."""

    def __init__(self, sampling: Sampling, seeds: Sequence[int]) -> None:
        """`seeds` has one for each prompt."""
        self.sampling = sampling
        self.seeds = seeds
        self._generators: list[torch.Generator] = []  # made once the device is known

    def of_prompt(self, number: int) -> "Sampler":
        """For a model that takes the batch's prompts one at a time."""
        return Sampler(self.sampling, [self.seeds[number]])

    def with_noise(self, logits: Tensor) -> Tensor:
        """[prompts, vocabulary]. It is called once for each new token."""
        if not self._generators:
            self._generators = [torch.Generator(logits.device).manual_seed(seed) for seed in self.seeds]
        logits = logits.float()
        scaled = (logits - logits.amax(dim=1, keepdim=True)) / self.sampling.temperature
        waits = torch.empty_like(scaled)
        for row, generator in zip(waits, self._generators, strict=True):
            row.exponential_(generator=generator)
        return self._truncated(scaled) - waits.clamp_min(torch.finfo(waits.dtype).tiny).log()

    def _truncated(self, logits: Tensor) -> Tensor:
        """Leaves the `top_k` likeliest tokens, and of those the fewest whose probabilities reach `top_p`."""
        top_k, top_p = self.sampling.top_k, self.sampling.top_p
        if top_k is not None and top_k < logits.shape[1]:
            logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -math.inf)
        if top_p is not None and top_p < 1:
            descending = logits.sort(descending=True).values
            probabilities = descending.softmax(dim=1)
            is_needed = probabilities.cumsum(dim=1) - probabilities < top_p
            least = descending.masked_fill(~is_needed, math.inf).amin(dim=1, keepdim=True)
            logits = logits.masked_fill(logits < least, -math.inf)
        return logits

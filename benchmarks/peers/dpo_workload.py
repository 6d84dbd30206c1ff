"""The frozen workload of DPO: Qwen3-VL-2B's shape, all of it trained, on pairs with photographs."""

import random
from dataclasses import dataclass

from vlm_workload import VlmSample, vlm_step

from workloads import text_length

PAIRS_PER_STEP = 32  # as many sequences as the VLM workload has
BETA = 0.1


@dataclass(frozen=True)
class Pair:
    """A sample of the VLM workload, and a worse answer to its question, whose length is drawn as the other's was."""

    chosen: VlmSample
    rejected: int  # tokens

    @property
    def tokens(self) -> int:
        """Of both sides, each with the prompt."""
        return 2 * self.chosen.tokens - self.chosen.supervised + self.rejected


def pair_step(step: int) -> list[Pair]:
    rng = random.Random(f"pairs-{step}")
    return [Pair(sample, text_length(rng) * 3 // 5) for sample in vlm_step(step)[:PAIRS_PER_STEP]]

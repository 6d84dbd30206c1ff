"""Scoring in the place of an objective: it hands over each token's log-probability, and learns nothing."""

from dataclasses import dataclass

from torch import Tensor

from motley.objectives.objective import Head, Objective

TOKENS = "tokens"
LOGPROBS = "logprobs"
TOP_IDS = "top_ids"
TOP_LOGPROBS = "top_logprobs"


@dataclass
class Scoring(Objective):
    top_k: int = 0

    def loss(self, head: Head) -> Tensor:
        logprobs = head.logprobs()
        head.log(LOGPROBS, logprobs)
        if self.top_k:
            top_logprobs, top_ids = head.top(self.top_k)
            head.log(TOP_IDS, top_ids)
            head.log(TOP_LOGPROBS, top_logprobs)
        return head.token_share(-logprobs)

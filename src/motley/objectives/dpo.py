"""Direct preference optimization (Rafailov et al., 2023): a logistic loss on the margin between two answers."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from motley.objectives.objective import REFERENCE, Head, Objective


@dataclass
class Dpo(Objective):
    beta: float = 0.1

    pairs = True
    needs_reference = True
    metrics = ("margin", "accuracy", "chosen_reward", "rejected_reward")

    def loss(self, head: Head) -> Tensor:
        rewards = self.beta * head.per_sequence(head.logprobs() - head.values[REFERENCE])
        chosen, rejected = rewards[0::2], rewards[1::2]
        margins = chosen - rejected
        head.log("margin", head.sequence_share(margins))
        head.log("accuracy", head.sequence_share(margins > 0))
        head.log("chosen_reward", head.sequence_share(chosen))
        head.log("rejected_reward", head.sequence_share(rejected))
        return head.sequence_share(-F.logsigmoid(margins))

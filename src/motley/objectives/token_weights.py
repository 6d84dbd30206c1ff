"""Cross-entropy with a signed weight on each token. Any loss's gradient can be given so: the weight is −∂loss/∂logp."""

from torch import Tensor

from motley.objectives.objective import Head, Objective

WEIGHTS = "weights"


class TokenWeights(Objective):
    columns = (WEIGHTS,)

    def loss(self, head: Head) -> Tensor:
        return head.token_loss(lambda logprobs, rows: -head.values[WEIGHTS][rows] * logprobs)

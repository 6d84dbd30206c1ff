"""Next-token prediction: the mean cross-entropy over all supervised tokens of a step."""

from torch import Tensor

from motley.kernels.loss import cross_entropy
from motley.objectives.objective import Head, Objective


class CrossEntropy(Objective):
    def loss(self, head: Head) -> Tensor:
        return head.token_loss(cross_entropy)

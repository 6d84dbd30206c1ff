"""The two sides of a loss: an objective, and the head that it asks for log-probabilities."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from motley.schedule.sizes import Sizes

# From the log-probabilities of some of a pack's supervised tokens, and which of them these are, to each one's loss.
TokenLoss = Callable[[Tensor, slice], Tensor]


class Head(Protocol):
    """A model's output layer on the supervised tokens of one pack. It hides `tp`, `cp` and the chunks of logits."""

    def token_loss(self, loss_of: TokenLoss) -> Tensor:
        """The sum of the tokens' losses, over the step's denominator. No token's loss may depend on another's."""


class Objective(Protocol):
    """A step's loss is a sum over an integer. So neither packs nor ranks can change it."""

    def denominator(self, sizes: Sizes) -> int:
        """For the samples of a whole step. It is known before any forward pass."""

    def loss(self, head: Head) -> Tensor:
        """One pack's share of the step's loss."""

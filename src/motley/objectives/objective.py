"""The two sides of a loss: an objective, and the head that it asks for log-probabilities."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Protocol

from torch import Tensor

from motley.schedule.sizes import Sizes

# From the log-probabilities of some of a pack's supervised tokens, and which of them these are, to each one's loss.
TokenLoss = Callable[[Tensor, slice], Tensor]
REFERENCE = "reference"  # among a head's `values`: each token's log-probability under the model that the run began with


class Head(Protocol):
    """A model's output layer on this rank's supervised tokens of one pack. It hides `tp`, `cp` and chunks of logits.

    A *share* is a sum over the step's denominator, of which all packs' and ranks' add up to the step's mean.
    """

    @property
    def values(self) -> Mapping[str, Tensor]:
        """What the samples carry for each token, by name: [tokens, ...]."""

    def token_loss(self, loss_of: TokenLoss) -> Tensor:
        """The share of these losses, in one pass over the logits. No token's loss may depend on another's."""

    def logprobs(self, ids: Tensor | None = None) -> Tensor:
        """[tokens] of the tokens themselves, or [tokens, k] of these `ids` in their places. With ordinary autograd."""

    def top(self, k: int) -> tuple[Tensor, Tensor]:
        """The log-probabilities and ids of the likeliest tokens, both [tokens, k]. It has no gradient."""

    def per_sequence(self, values: Tensor) -> Tensor:
        """From [tokens] to the sum over each whole sequence of the pack. A pair is two: the chosen one comes first."""

    def token_share(self, values: Tensor) -> Tensor:
        """Of values for each token."""

    def sequence_share(self, values: Tensor) -> Tensor:
        """Of values for each sequence or pair, as they follow from `per_sequence`."""

    def log(self, name: str, value: Tensor) -> None:
        """Hands over the share of one of the objective's `metrics`; in scoring, a result for each token."""


class Objective(ABC):
    """A step's loss is a sum over an integer. So neither packs nor ranks can change it."""

    pairs = False  # a sample is two sequences, from a row's `chosen` and `rejected`
    needs_reference = False  # its head's `values` have `REFERENCE`
    columns: tuple[str, ...] = ()  # of the data, with a number for the row or for each token; they join those `values`
    metrics: tuple[str, ...] = ()  # what it logs beside the loss

    def denominator(self, sizes: Sizes) -> int:
        """For the samples of a whole step: its pairs, or else its supervised tokens."""
        return len(sizes.tokens) if self.pairs else int(sizes.supervised.sum())

    @abstractmethod
    def loss(self, head: Head) -> Tensor:
        """One pack's share of the step's loss."""

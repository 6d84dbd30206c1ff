"""What an update rule is. It owns its state. Clipping, and agreeing on whether to update, are not its job."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class TrainedWeight(Protocol):
    """This rank's shard of a weight that trains."""

    shape: tuple[int, ...]  # of the whole weight

    def value(self) -> Tensor:
        """In fp32, to be updated in place."""

    def gradient_as_held(self) -> Tensor:
        """In fp32 or bf16, not yet clipped."""

    def rounded(self) -> Tensor | None:
        """The bf16 copy that the model computes with, if there is one. The rule keeps it equal to the value."""


class RuleState(NamedTuple):
    """An update rule's state for one weight, by the names under which checkpoints store it.

    Saving and resuming read and write these very tensors, so the rule must update them in place.
    """

    sharded: Mapping[str, Tensor]  # each in the shape of the weight's shard
    scalars: Mapping[str, Tensor]  # the same on all shards


class UpdateRule(ABC):
    @abstractmethod
    def state(self, weight: TrainedWeight) -> RuleState: ...

    @abstractmethod
    def update(self, weights: Sequence[TrainedWeight], lr: float, clip_divisor: Tensor, skip: Tensor) -> None:
        """Update the weights from their gradients over `clip_divisor`; or change nothing, if `skip` is 1.

        Both are fp32 scalars on the device. The host must not wait for them.
        """

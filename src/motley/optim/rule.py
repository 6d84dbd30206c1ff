"""What an update rule is. It owns its state. Clipping, and agreeing on whether to update, are not its job."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

Value = TypeVar("Value")


class TrainedWeight(Protocol):
    """This rank's shard of a weight that trains."""

    name: str
    shape: tuple[int, ...]  # of the whole weight
    box: tuple[slice, ...]  # where the shard lies in it. FSDP may leave a rank no rows

    def value(self) -> Tensor:
        """In fp32, to be updated in place."""

    def gradient_as_held(self) -> Tensor:
        """In fp32 or bf16, not yet clipped."""

    def rounded(self) -> Tensor | None:
        """The bf16 copy that the model computes with, if there is one. The rule keeps it equal to the value."""


class Arriving(Protocol):
    def wait(self) -> Tensor: ...


class Peers(Protocol):
    """The ranks that hold shards or replicas of the same weights."""

    @property
    def index(self) -> int:
        """Of this rank among them."""

    @property
    def size(self) -> int: ...

    def gather(self, value: Value) -> list[Value]:
        """Every member's value. It waits for the device, so it has no place in an update."""

    def all_to_all(self, outgoing: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Arriving:
        """Start to send each member its run of values, and to receive a run from each."""


class RuleState(NamedTuple):
    """An update rule's state for one weight, by the names under which checkpoints store it.

    Saving and resuming read and write these very tensors, so the rule must update them in place.
    """

    sharded: Mapping[str, Tensor]  # each in the shape of the weight's shard
    scalars: Mapping[str, Tensor]  # the same on all shards


class UpdateRule(ABC):
    """It is made for the weights of one part of the model, on each rank that holds the part."""

    @abstractmethod
    def state(self, weight: TrainedWeight) -> RuleState: ...

    @abstractmethod
    def update(self, lr: float, clip_divisor: Tensor, skip: Tensor) -> None:
        """Update the weights from their gradients over `clip_divisor`; or change nothing, if `skip` is 1.

        Both are fp32 scalars on the device. The host must not wait for them.
        """

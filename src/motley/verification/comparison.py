"""How far a layout's steps are from those of one process, and how far they may be."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import torch
from torch import Tensor

from motley.engine.checkpoint.pieces import Pieces

# A tensor is measured against its own norm, or against this share of what is usual in its module if that is more.
# Otherwise rounding alone would fail a gradient that is zero in exact arithmetic, as a key bias's is.
FLOOR = 0.1


class Kind(StrEnum):
    """What is compared."""

    LOSS = "loss"
    NORM = "gradient norm"
    GRADIENT = "gradient"
    UPDATE = "update"


@dataclass(frozen=True)
class Difference:
    """How far one figure or tensor of one step is from its value in one process."""

    kind: Kind
    step: int
    size: float  # relative; infinite where either side is not finite
    part: str = ""
    weight: str = ""
    limit: float = 0.0
    rounding: float | None = None  # how far a change in the weights' last bit moves this tensor, if that was measured

    @property
    def ok(self) -> bool:
        return self.size <= self.limit

    @property
    def excess(self) -> float:
        """The size as a multiple of the limit."""
        return relative(self.size, self.limit)


@dataclass(frozen=True)
class Comparison:
    """The result of `motley.verify`."""

    losses: tuple[tuple[float, float], ...]  # by step: of one process, of the layout
    differences: tuple[Difference, ...]  # of every tensor in every step

    @property
    def ok(self) -> bool:
        return all(difference.ok for difference in self.differences)

    @property
    def largest(self) -> float:
        """The largest relative difference of any kind."""
        return max(difference.size for difference in self.differences)

    @property
    def worst(self) -> Difference:
        """The difference that is nearest to its limit, or furthest over it."""
        return max(self.differences, key=lambda difference: difference.excess)

    @property
    def loss(self) -> float:
        """The largest relative difference in any step's loss."""
        return max(difference.size for difference in self.of(Kind.LOSS))

    @property
    def gradients(self) -> dict[str, Difference]:
        """Each part's worst gradient in any step."""
        return self._worst_by_part(Kind.GRADIENT)

    @property
    def updates(self) -> dict[str, Difference]:
        """Each part's worst update in any step."""
        return self._worst_by_part(Kind.UPDATE)

    @property
    def rounding(self) -> float | None:
        """The most that rounding alone moves any gradient, if that was measured."""
        measured = [difference.rounding for difference in self.differences if difference.rounding is not None]
        return max(measured, default=None)

    def of(self, kind: Kind) -> list[Difference]:
        return [difference for difference in self.differences if difference.kind == kind]

    def with_limits(self, limits: Mapping[Kind, float]) -> "Comparison":
        differences = tuple(replace(difference, limit=limits[difference.kind]) for difference in self.differences)
        return replace(self, differences=differences)

    def _worst_by_part(self, kind: Kind) -> dict[str, Difference]:
        worst_last = sorted(self.of(kind), key=lambda difference: (difference.part, difference.excess))
        return {difference.part: difference for difference in worst_last}


def relative(difference: float, scale: float) -> float:
    """`difference / scale`, where no difference is 0 on any scale, and one that cannot be measured is infinite."""
    if not difference:
        return 0.0
    if not scale or not math.isfinite(difference):
        return math.inf
    return difference / scale


def scales(tensors: Sequence[Tensor]) -> Iterator[float]:
    """What a difference in each of one part's tensors is relative to: its norm, but no less than `FLOOR` allows."""
    norms = [tensor.double().norm().item() for tensor in tensors]
    root_mean_square = math.hypot(*norms) / math.sqrt(sum(tensor.numel() for tensor in tensors))
    for tensor, norm in zip(tensors, norms, strict=True):
        yield max(norm, FLOOR * root_mean_square * math.sqrt(tensor.numel()))


def distance(whole: Tensor, others: Pieces, name: str, slack: Tensor | float = 0.0) -> float:
    """The L2 distance from a whole tensor to a layout's pieces of it. Each value may differ by its `slack` for free.

    Where several ranks hold a piece, the copy that is furthest off counts. A hole is infinitely far.
    """
    whole = whole.cpu().double()
    gaps = torch.full_like(whole, -1.0)  # negative until some piece covers the value
    for box, piece in others.each(name):
        gaps[box] = gaps[box].maximum((piece - whole[box]).abs())
    if (gaps < 0).any():
        return math.inf
    return (gaps - slack).clamp(min=0).norm().item()


def last_place(values: Tensor) -> Tensor:
    """One unit in the last place (ULP) of each fp32 value, on the host."""
    magnitudes = values.detach().cpu().abs()
    return (magnitudes.nextafter(torch.tensor(math.inf)) - magnitudes).double()

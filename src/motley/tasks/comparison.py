"""How far two runs are apart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from motley.engine.pieces import Pieces
from motley.engine.weights import Weight

# A tensor is measured against its own norm, or against this share of what is usual in its module if that is more.
# Otherwise rounding alone would fail a gradient that is zero in exact arithmetic, as a key bias's is, or a weight
# that starts at zero and which Adam moves by that gradient's sign.
FLOORS = {"gradients": 0.1, "weights": 1.0}


class Difference(NamedTuple):
    size: float  # relative; infinite where either side is not finite
    weight: str = ""
    step: int = 0


@dataclass(frozen=True)
class Comparison:
    losses: tuple[tuple[float, float], ...]  # by step: of one process, of the layout
    norms: tuple[tuple[float, float], ...]  # the same for the global gradient norm
    gradients: dict[str, Difference]  # by part, its worst tensor in any step
    weights: dict[str, Difference]  # the same after the last update
    tolerance: float
    rounding: float | None = None  # `largest` for one process whose weights differ in their last bit, if measured

    @property
    def loss(self) -> float:
        """The largest relative difference."""
        return max(relative(abs(one - other), abs(one)) for one, other in self.losses)

    @property
    def largest(self) -> float:
        norm = max(relative(abs(one - other), one) for one, other in self.norms)
        return max(self.loss, norm, *(entry.size for entry in (*self.gradients.values(), *self.weights.values())))

    @property
    def ok(self) -> bool:
        return self.largest <= self.tolerance


def relative(difference: float, scale: float) -> float:
    if not difference:
        return 0.0
    return difference / scale if scale and math.isfinite(difference) else math.inf


def worst(kind: str, tensors: Sequence[tuple[Weight, Tensor]], others: Pieces, step: int) -> Difference:
    """Compare one part's whole tensors with the same from another run."""
    norms = [tensor.double().norm().item() for _, tensor in tensors]
    usual = math.hypot(*norms) / math.sqrt(sum(tensor.numel() for _, tensor in tensors))
    found = []
    for (weight, tensor), norm in zip(tensors, norms, strict=True):
        difference = _distance(tensor.cpu().double(), others, weight.name)
        scale = max(norm, FLOORS[kind] * usual * math.sqrt(tensor.numel()))
        found.append(Difference(relative(difference, scale), weight.name, step))
    return max(found)


def _distance(whole: Tensor, others: Pieces, name: str) -> float:
    """Where several ranks hold a piece, the copy that is furthest off counts. A hole is infinitely far."""
    squares = torch.full_like(whole, -1.0)
    for box, piece in others.each(name):
        squares[box] = squares[box].maximum((piece - whole[box]).square())
    return math.inf if (squares < 0).any() else squares.sum().sqrt().item()

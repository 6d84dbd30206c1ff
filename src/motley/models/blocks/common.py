"""What all blocks share."""

from dataclasses import dataclass

from torch import Tensor, nn

from motley.kernels.documents import Documents
from motley.kernels.norm import norm_with_residual, rms_norm
from motley.models.cache import Cache
from motley.models.linear import blank
from motley.models.rotary import Angles


@dataclass(frozen=True)
class Shares:
    """For the balance loss. Both are [tokens], of this rank's slice."""

    document: Tensor
    weight: Tensor  # one over its document's length and the step's tokens; 0 for a filler


@dataclass(frozen=True)
class Context:
    """What every block of a pass may need beside its input."""

    documents: Documents
    positions: Tensor
    angles: Angles | None
    shares: Shares | None = None
    cache: Cache | None = None
    wanted: Tensor | None = None  # the only rows that are needed of a layer's closing MLP


class RmsNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = blank(width), eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)

    def with_residual(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """What the residual takes, and what the block does."""
        return norm_with_residual(hidden, self.weight, self.eps)

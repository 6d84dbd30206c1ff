"""What all blocks share."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from motley.kernels.documents import Documents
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


class RmsNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = blank(width), eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)).to(x.dtype)

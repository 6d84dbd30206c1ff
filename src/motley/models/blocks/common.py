"""What all blocks share."""

from dataclasses import dataclass

from torch import Tensor, nn

from motley.kernels.documents import Documents
from motley.kernels.norm import norm_with_residual, rms_norm, zero_centred_rms_norm
from motley.models.cache import Cache
from motley.models.linear import meta_parameter
from motley.models.rotary import Angles
from motley.recipe.schema import Recompute


@dataclass(frozen=True)
class BalanceWeights:
    """How each token of this rank's slice counts in the routers' balance loss."""

    document: Tensor  # [tokens]: the number of its document in the pack
    weight: Tensor  # [tokens]: one over its document's length and the step's tokens; 0 in a filler


@dataclass(frozen=True)
class Context:
    """What a block may need beside its input."""

    documents: Documents  # a block that mixes tokens must not cross their bounds
    positions: Tensor  # [tokens], within the document
    angles: Angles | None  # of the rotary embedding
    balance: BalanceWeights | None = None  # in training, if the stage has experts
    cache: Cache | None = None  # in generation
    recompute: Recompute = "none"  # what of the layer runs again in the backward pass
    wanted_rows: Tensor | None = None  # the layer's last block, which is row-wise, runs on these alone


class RmsNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = meta_parameter(width)
        self.eps = eps
        self.zero_centred = False  # the decoder sets it, for all its norms alike

    def forward(self, x: Tensor) -> Tensor:
        norm = zero_centred_rms_norm if self.zero_centred else rms_norm
        return norm(x, self.weight, self.eps)

    def with_residual(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """`hidden` for the residual, and its norm for the block. One kernel then adds the two gradients."""
        return norm_with_residual(hidden, self.weight, self.eps, zero_centred=self.zero_centred)

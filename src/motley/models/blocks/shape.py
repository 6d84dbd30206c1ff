"""How a block describes itself. The engine, the sharding and the planner know a block only by its shape."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from torch import nn

from motley.models.blocks.splits import Split
from motley.models.blueprint import Fill


class AttentionSpan(NamedTuple):
    """The part of a block whose cost grows with the square of a sample's length."""

    channels: int  # of all query heads together
    window: int | None


class Footprint(NamedTuple):
    """For each token, the values that a block moves outside its matmuls, and those that it holds."""

    forward: float  # read and written in the forward pass
    backward: float
    saved: float  # from the forward pass until the backward pass
    transient: float  # alive beside those while the backward pass is in the block


class BlockShape(ABC):
    """The sizes of one residual block, as a frozen dataclass. `name`, `build` and `work` are all that it must have."""

    name: ClassVar[str]  # of the block within its layer, and so a part of its weights' keys in checkpoints
    efficiency: ClassVar[float] = 0.8  # against a plain matmul; the rest of its time goes to moving values about
    row_wise: ClassVar[bool] = False  # no token's result depends on another token
    generates: ClassVar[bool] = False  # it mixes tokens, and keeps what it needs of earlier ones in `Context.cache`

    @abstractmethod
    def build(self, width: int, eps: float) -> nn.Module:
        """The block, with its parameters on the meta device.

        It is called with `hidden` [tokens, width] and a `Context`, and returns `hidden` with its own result added.
        A block with experts returns its router's load beside that.
        """

    @abstractmethod
    def work(self, width: int) -> int:
        """Multiply-adds for a token, but for those of `attention`."""

    def split(self) -> Split | None:
        """How ranks share its weights out. Without a split, a block takes `tp` and `cp` only if it is `row_wise`."""
        return None

    def attention(self) -> AttentionSpan | None:
        return None

    def experts(self) -> int:
        """The routed experts that it has."""
        return 0

    def lora_target(self) -> str:
        """The entry of `lora.targets` that chooses its linear layers. Any block that mixes tokens is `attention`."""
        return "mlp" if self.row_wise or self.experts() else "attention"

    def stored_row(self, weight: str) -> int | None:
        """Where files hold this weight in one tensor with others: the row at which it begins."""
        return None

    def fresh(self, weight: str, seed: int) -> Fill | None:
        """The first values of a weight, where a model without pretrained ones needs other than the usual."""
        return None

    # The rest is for the planner alone.

    def dense_work(self, width: int) -> int:
        """The part of `work` that is plain matmuls."""
        return self.work(width)

    def routed_expert(self) -> "BlockShape | None":
        """The shape of one of them."""
        return None

    def expert_work(self, width: int) -> int:
        """Multiply-adds for a token in one routed expert."""
        return 0

    def footprint_around_experts(self, width: int, trains: bool) -> Footprint:
        """The part of `footprint` that is not the routed experts'."""
        return self.footprint(width, trains)

    def last_matmul_inputs(self) -> int:
        """The inputs of the matmul that ends the block, if one does. Recomputation stops before it."""
        return 0

    def footprint(self, width: int, trains: bool) -> Footprint:
        return Footprint(forward=2 * width, backward=3 * width, saved=2 * width, transient=width)

    def remade_values(self) -> int:
        """Of a token's saved values, those that the compiled block computes again instead."""
        return 0

"""The decoder's four kinds of residual block, on packed `[tokens, width]`."""

from torch import Tensor, nn

from motley.models.blocks.attention import Attention, AttentionShape
from motley.models.blocks.common import Context
from motley.models.blocks.mamba import Mamba, MambaShape
from motley.models.blocks.mlp import Mlp, MlpShape
from motley.models.blocks.moe import Moe, MoeShape
from motley.models.blocks.router import RouterShape

__all__ = ["PACES", "AttentionShape", "BlockShape", "Layer", "MambaShape", "MlpShape", "MoeShape", "RouterShape"]

BlockShape = AttentionShape | MambaShape | MlpShape | MoeShape
KINDS: dict[type, type[nn.Module]] = {AttentionShape: Attention, MambaShape: Mamba, MlpShape: Mlp, MoeShape: Moe}
# Of a plain matmul's: the rest of a block's time goes to moving values about.
PACES: dict[type, float] = {AttentionShape: 0.8, MambaShape: 0.75, MlpShape: 0.9, MoeShape: 0.45}


class Layer(nn.Module):
    """The blocks that a checkpoint counts as one layer, each named after its kind."""

    def __init__(self, shapes: tuple[BlockShape, ...], width: int, eps: float) -> None:
        super().__init__()
        for shape in shapes:
            kind = KINDS[type(shape)]
            self.add_module(kind.__name__.lower(), kind(shape, width, eps))

    def forward(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        """Beside the result, its router's load. That is returned, not kept, so recomputation cannot count it twice."""
        load = None
        for block in self.children():
            if isinstance(block, Moe):
                hidden, load = block(hidden, context)
            else:
                hidden = block(hidden, context)
        return hidden, load

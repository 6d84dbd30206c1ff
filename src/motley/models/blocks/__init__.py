"""The decoder's residual blocks, on packed `[tokens, width]`. `shape.py` says how a block describes itself."""

from motley.models.blocks.attention import AttentionShape
from motley.models.blocks.common import Context, RmsNorm
from motley.models.blocks.delta import DeltaShape
from motley.models.blocks.mamba import MambaShape
from motley.models.blocks.mlp import MlpShape
from motley.models.blocks.moe import MoeShape
from motley.models.blocks.router import RouterShape
from motley.models.blocks.shape import BlockShape

__all__ = [
    "AttentionShape",
    "BlockShape",
    "Context",
    "DeltaShape",
    "MambaShape",
    "MlpShape",
    "MoeShape",
    "RmsNorm",
    "RouterShape",
]

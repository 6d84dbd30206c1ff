"""DINOv2, which interpolates its position table for each input itself."""

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from motley.models.encoders.layered import mark_built_in
from motley.models.encoders.packed import Dinov2Layer
from motley.models.encoders.vision import VisionFamily
from motley.models.encoders.vit import ATTENTION_NAMES
from motley.models.linear import Linear


class SplitSwiGlu(nn.Module):
    """The largest DINOv2's MLP with its gate and up projections apart, so that each can be split over ranks."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = Linear.sized(width, inner, bias=True)
        self.up_proj = Linear.sized(width, inner, bias=True)
        self.down_proj = Linear.sized(inner, width, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


def split_swiglu(model: PreTrainedModel) -> None:
    for layer in model.encoder.layer:
        if hasattr(layer.mlp, "weights_out"):  # later versions of transformers keep them apart already
            layer.mlp = SplitSwiGlu(*layer.mlp.weights_out.weight.shape)


FAMILY = VisionFamily(
    default_processor="BitImageProcessorPil",
    marker_weight="embeddings.cls_token",
    class_tokens=1,
    unused=r"layernorm\.|embeddings\.mask_token",
    column_parallel=r"\.(query|key|value|fc1|gate_proj|up_proj)$",
    row_parallel=r"\.(output\.dense|fc2|weights_out)$",
    position_table=None,
    names=(*ATTENTION_NAMES, (r"mlp\.down_proj", "mlp.weights_out")),
    fused_parts=("mlp.gate_proj", "mlp.up_proj"),
    fused_name="mlp.weights_in",
    adjust=split_swiglu,
    pack_layer=Dinov2Layer,
)
mark_built_in("dinov2", FAMILY)

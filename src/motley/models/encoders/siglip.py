"""SigLIP's vision tower, without its pooling head."""

from motley.models.encoders.layered import mark_built_in
from motley.models.encoders.vision import VisionFamily

FAMILY = VisionFamily(
    default_processor="SiglipImageProcessorPil",
    marker_weight="embeddings.patch_embedding.weight",
    class_tokens=0,
    unused=r"post_layernorm\.",
    column_parallel=r"\.([qkv]_proj|fc1)$",
    row_parallel=r"\.(out_proj|fc2)$",
    position_table="embeddings.position_embedding.weight",
    config_overrides=(("vision_use_head", False),),
)
mark_built_in("siglip", FAMILY)

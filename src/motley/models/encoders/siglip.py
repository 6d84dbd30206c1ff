"""SigLIP's vision tower, without its pooling head."""

from motley.models.encoders.layered import mark_built_in
from motley.models.encoders.vision import VisionFamily

FAMILY = VisionFamily(
    processor="SiglipImageProcessorPil",
    anchor="embeddings.patch_embedding.weight",
    class_tokens=0,
    unused=r"post_layernorm\.",
    by_outputs=r"\.([qkv]_proj|fc1)$",
    by_inputs=r"\.(out_proj|fc2)$",
    positions="embeddings.position_embedding.weight",
    fixed=(("vision_use_head", False),),
)
mark_built_in("siglip", FAMILY)

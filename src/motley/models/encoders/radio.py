"""RADIO, which normalises its pixels and interpolates its position table itself."""

from motley.models.encoders.layered import mark_built_in
from motley.models.encoders.packed import Dinov2Layer
from motley.models.encoders.vision import VisionFamily
from motley.models.encoders.vit import ATTENTION_NAMES

FAMILY = VisionFamily(
    default_processor="CLIPImageProcessorPil",
    marker_weight="radio_model.model.patch_generator.pos_embed",
    class_tokens="num_summary_tokens",
    unused=r"embeddings\.video_",
    column_parallel=r"\.(query|key|value|fc1|gate_proj|up_proj)$",
    row_parallel=r"\.(output\.dense|fc2|down_proj)$",
    position_table=None,
    pack_layer=Dinov2Layer,
    normaliser="input_conditioner",
    optional=r".*\.layer_scale\d\.",
    names=ATTENTION_NAMES,
    fused_parts=("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    fused_name="attn.qkv",
    file_names=(
        (r"^embeddings\.video_patch_projection", "model.patch_generator.video_embedder"),
        (r"^embeddings\.patch_projection", "model.patch_generator.embedder"),
        (r"^embeddings\.position_embedding", "model.patch_generator.pos_embed"),
        (r"^embeddings\.cls_register_token", "model.patch_generator.cls_token.token"),
        (r"^encoder\.layer", "model.blocks"),
        (r"attention\.output\.dense", "attn.proj"),
        (r"^", "radio_model."),
    ),
)
mark_built_in("radio", FAMILY)

"""RADIO, which normalises its pixels and fits its position table itself."""

from motley.models.encoders.layered import mark_built_in
from motley.models.encoders.packed import ScaledLayer
from motley.models.encoders.vision import VisionFamily
from motley.models.encoders.vit import ATTENTION_NAMES

FAMILY = VisionFamily(
    processor="CLIPImageProcessorPil",
    anchor="radio_model.model.patch_generator.pos_embed",
    class_tokens="num_summary_tokens",
    unused=r"embeddings\.video_",
    by_outputs=r"\.(query|key|value|fc1|gate_proj|up_proj)$",
    by_inputs=r"\.(output\.dense|fc2|down_proj)$",
    positions=None,
    packed=ScaledLayer,
    normaliser="input_conditioner",
    optional=r".*\.layer_scale\d\.",
    names=ATTENTION_NAMES,
    joined=(("attention.attention.query", "attention.attention.key", "attention.attention.value"), "attn.qkv"),
    in_files=(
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

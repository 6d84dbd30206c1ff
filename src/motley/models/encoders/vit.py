"""The original vision transformer."""

from motley.models.encoders.layered import mark_built_in
from motley.models.encoders.vision import VisionFamily

ATTENTION_NAMES = (
    (r"attention\.q_proj", "attention.attention.query"),
    (r"attention\.k_proj", "attention.attention.key"),
    (r"attention\.v_proj", "attention.attention.value"),
    (r"attention\.o_proj", "attention.output.dense"),
)

FAMILY = VisionFamily(
    default_processor="ViTImageProcessorPil",
    marker_weight="embeddings.cls_token",
    class_tokens=1,
    unused=r"(layernorm|pooler)\.",
    column_parallel=r"\.(query|key|value|intermediate\.dense)$",
    row_parallel=r"\.output\.dense$",
    position_table="embeddings.position_embeddings",
    names=(
        (r"^layers\.", "encoder.layer."),
        *ATTENTION_NAMES,
        (r"mlp\.fc1", "intermediate.dense"),
        (r"mlp\.fc2", "output.dense"),
    ),
)
mark_built_in("vit", FAMILY)

"""Qwen2 and Qwen2.5: biases on queries, keys and values."""

from transformers import PreTrainedConfig

from motley.models.blocks import AttentionShape, BlockShape, MlpShape
from motley.models.families.family import Family, heads, window_by_layer


def layer(config: PreTrainedConfig, number: int) -> tuple[BlockShape, ...]:
    attention = AttentionShape(*heads(config), qkv_bias=True, window=window_by_layer(config, number))
    return attention, MlpShape(config.intermediate_size, config.hidden_act)


FAMILY = Family(layer)

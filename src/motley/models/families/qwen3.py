"""Qwen3: a norm on each head's queries and keys."""

from transformers import PreTrainedConfig

from motley.models.blocks import AttentionShape, BlockShape, MlpShape
from motley.models.families.family import Family, heads, window_by_layer


def layer(config: PreTrainedConfig, number: int) -> tuple[BlockShape, ...]:
    bias, window = config.attention_bias, window_by_layer(config, number)
    attention = AttentionShape(*heads(config), qkv_bias=bias, out_bias=bias, qk_norm=True, window=window)
    return attention, MlpShape(config.intermediate_size, config.hidden_act)


FAMILY = Family(layer)

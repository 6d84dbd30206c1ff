"""Llama, and models of its type such as SmolLM2."""

from transformers import PreTrainedConfig

from motley.models.blocks import AttentionShape, BlockShape, MlpShape
from motley.models.families.family import Family, heads


def layer(config: PreTrainedConfig, number: int) -> tuple[BlockShape, ...]:
    attention = AttentionShape(*heads(config), qkv_bias=config.attention_bias, out_bias=config.attention_bias)
    return attention, MlpShape(config.intermediate_size, config.hidden_act, config.mlp_bias)


FAMILY = Family(layer)

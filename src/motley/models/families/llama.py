"""Llama, and models of its type such as SmolLM2."""

from collections.abc import Iterator

from transformers import PreTrainedConfig

from motley.models.blocks import AttentionShape, BlockShape, MlpShape
from motley.models.families.family import Family, heads


def layers(config: PreTrainedConfig) -> Iterator[tuple[BlockShape, ...]]:
    attention = AttentionShape(*heads(config), qkv_bias=config.attention_bias, out_bias=config.attention_bias)
    for _ in range(config.num_hidden_layers):
        yield attention, MlpShape(config.intermediate_size, config.hidden_act, config.mlp_bias)


FAMILY = Family(layers)

"""Qwen3: a norm on each head's queries and keys."""

from collections.abc import Iterator

from transformers import PreTrainedConfig

from motley.models.blocks import AttentionShape, BlockShape, MlpShape
from motley.models.families.family import Family, heads, windows


def layers(config: PreTrainedConfig) -> Iterator[tuple[BlockShape, ...]]:
    for window in windows(config):
        bias = config.attention_bias
        attention = AttentionShape(*heads(config), qkv_bias=bias, out_bias=bias, qk_norm=True, window=window)
        yield attention, MlpShape(config.intermediate_size, config.hidden_act)


FAMILY = Family(layers)

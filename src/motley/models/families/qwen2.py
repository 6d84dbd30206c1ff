"""Qwen2 and Qwen2.5: biases on queries, keys and values."""

from collections.abc import Iterator

from transformers import PreTrainedConfig

from motley.models.blocks import AttentionShape, BlockShape, MlpShape
from motley.models.families.family import Family, heads, windows


def layers(config: PreTrainedConfig) -> Iterator[tuple[BlockShape, ...]]:
    for window in windows(config):
        attention = AttentionShape(*heads(config), qkv_bias=True, window=window)
        yield attention, MlpShape(config.intermediate_size, config.hidden_act)


FAMILY = Family(layers)

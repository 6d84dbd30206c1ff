"""Mistral: one sliding window, if any, for all layers."""

from collections.abc import Iterator

from transformers import PreTrainedConfig

from motley.models.blocks import AttentionShape, BlockShape, MlpShape
from motley.models.families.family import Family, heads


def layers(config: PreTrainedConfig) -> Iterator[tuple[BlockShape, ...]]:
    attention = AttentionShape(*heads(config), window=config.sliding_window)
    for _ in range(config.num_hidden_layers):
        yield attention, MlpShape(config.intermediate_size, config.hidden_act)


FAMILY = Family(layers)

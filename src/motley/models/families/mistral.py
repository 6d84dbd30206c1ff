"""Mistral: one sliding window, if any, for all layers."""

from transformers import PreTrainedConfig

from motley.models.blocks import AttentionShape, BlockShape, MlpShape
from motley.models.families.family import Family, heads


def layer(config: PreTrainedConfig, number: int) -> tuple[BlockShape, ...]:
    attention = AttentionShape(*heads(config), window=config.sliding_window)
    return attention, MlpShape(config.intermediate_size, config.hidden_act)


FAMILY = Family(layer)

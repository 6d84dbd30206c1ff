"""The family of 0.1.0's `extending.md`, as it stood there."""

from motley.models import families
from motley.models.blocks import AttentionShape, MlpShape
from motley.models.families.family import Family, heads


def layers(config):
    attention = AttentionShape(*heads(config), qkv_bias=config.attention_bias, out_bias=config.attention_bias)
    for _ in range(config.num_hidden_layers):
        yield attention, MlpShape(config.intermediate_size, config.hidden_act, config.mlp_bias, gated=False)


families.register("arcee", Family(layers))

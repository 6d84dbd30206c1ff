"""Qwen3 with softmax-routed experts in some or all layers."""

from collections.abc import Iterator

from transformers import PreTrainedConfig

from motley.models.blocks import AttentionShape, BlockShape, MlpShape, MoeShape, RouterShape
from motley.models.families.family import LLAMA_NAMES, Family, heads

NAMES = (
    *LLAMA_NAMES,
    (r"\.moe\.norm\.", ".post_attention_layernorm."),
    (r"\.moe\.router\.", ".mlp.gate."),
    (r"\.moe\.experts\.(\w+)$", r".mlp.experts.{}.\1_proj.weight"),
)


def has_experts(config: PreTrainedConfig, layer: int) -> bool:
    if not getattr(config, "num_experts", 0):
        return False
    return (layer + 1) % config.decoder_sparse_step == 0 and layer not in config.mlp_only_layers


def layers(config: PreTrainedConfig) -> Iterator[tuple[BlockShape, ...]]:
    bias = config.attention_bias
    attention = AttentionShape(*heads(config), qkv_bias=bias, out_bias=bias, qk_norm=True, window=config.sliding_window)
    router = RouterShape(config.num_experts, config.num_experts_per_tok, "softmax", config.norm_topk_prob)
    moe = MoeShape(router, MlpShape(config.moe_intermediate_size, config.hidden_act))
    mlp = MlpShape(config.intermediate_size, config.hidden_act)
    for number in range(config.num_hidden_layers):
        yield attention, moe if has_experts(config, number) else mlp


FAMILY = Family(layers, NAMES)

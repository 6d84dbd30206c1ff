"""Qwen3.5, dense and with experts: gated delta nets, with gated attention in every few layers."""

from collections.abc import Iterator
from dataclasses import replace

from transformers import PreTrainedConfig

from motley.errors import MotleyError
from motley.models.blocks import AttentionShape, BlockShape, DeltaShape, MlpShape, MoeShape, RouterShape
from motley.models.families import qwen3_moe
from motley.models.families.family import Family, heads

NAMES = (
    *qwen3_moe.NAMES,
    (r"\.moe\.shared\.(gate|up|down)\.", r".mlp.shared_expert.\1_proj."),
    (r"\.moe\.shared_gate$", ".mlp.shared_expert_gate.weight"),
    (r"\.delta\.norm\.", ".input_layernorm."),
    (r"\.delta\.[qkv]\.", ".linear_attn.in_proj_qkv."),
    (r"\.delta\.z\.", ".linear_attn.in_proj_z."),
    (r"\.delta\.beta\.", ".linear_attn.in_proj_b."),
    (r"\.delta\.dt\.", ".linear_attn.in_proj_a."),
    (r"\.delta\.conv_[qkv]\.", ".linear_attn.conv1d."),
    (r"\.delta\.gain$", ".linear_attn.norm.weight"),
    (r"\.delta\.out\.", ".linear_attn.out_proj."),
    (r"\.delta\.", ".linear_attn."),
)


def _delta_net(config: PreTrainedConfig) -> DeltaShape:
    if config.hidden_act not in ("silu", "swish"):
        raise MotleyError(f"llm.model: a gated delta net's activation must be silu, not {config.hidden_act}")
    return DeltaShape(
        heads=config.linear_num_value_heads,
        value_dim=config.linear_value_head_dim,
        key_heads=config.linear_num_key_heads,
        key_dim=config.linear_key_head_dim,
        kernel=config.linear_conv_kernel_dim,
    )


def _feed_forward(config: PreTrainedConfig) -> BlockShape:
    if not getattr(config, "num_experts", 0):
        return MlpShape(config.intermediate_size, config.hidden_act)
    router = RouterShape(config.num_experts, config.num_experts_per_tok, "softmax", normalise=True)
    expert = MlpShape(config.moe_intermediate_size, config.hidden_act)
    return MoeShape(router, expert, replace(expert, inner=config.shared_expert_intermediate_size), shared_gate=True)


def layers(config: PreTrainedConfig) -> Iterator[tuple[BlockShape, ...]]:
    bias = config.attention_bias
    attention = AttentionShape(*heads(config), qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True)
    for kind in config.layer_types:
        yield _delta_net(config) if kind == "linear_attention" else attention, _feed_forward(config)


FAMILY = Family(layers, NAMES, partial_rotary=True, zero_centred_norms=True)

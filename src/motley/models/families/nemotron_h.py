"""Nemotron-H: each layer is one block of any kind, and attention has no positions."""

from collections.abc import Iterator
from dataclasses import replace

from transformers import PreTrainedConfig

from motley.models.blocks import AttentionShape, BlockShape, MlpShape, MoeShape, RouterShape
from motley.models.families import mamba2
from motley.models.families.family import heads

NAMES = (
    *mamba2.NAMES,
    (r"\.attention\.([qkv])\.", r".mixer.\1_proj."),
    (r"\.attention\.out\.", ".mixer.o_proj."),
    (r"\.mlp\.(up|down)\.", r".mixer.\1_proj."),
    (r"\.moe\.router\.selection_bias$", ".mixer.gate.e_score_correction_bias"),
    (r"\.moe\.router\.", ".mixer.gate."),
    (r"\.moe\.experts\.(\w+)$", r".mixer.experts.{}.\1_proj.weight"),
    (r"\.moe\.shared\.(up|down)\.", r".mixer.shared_experts.\1_proj."),
    (r"\.moe\.narrow\.", ".mixer.fc1_latent_proj."),
    (r"\.moe\.widen\.", ".mixer.fc2_latent_proj."),
)


def layers(config: PreTrainedConfig) -> Iterator[tuple[BlockShape, ...]]:
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer  # slow to import

    mlp = MlpShape(config.intermediate_size, config.mlp_hidden_act, config.mlp_bias, gated=False)
    router = RouterShape(
        config.n_routed_experts,
        config.num_experts_per_tok,
        "sigmoid",
        config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        top_groups=config.topk_group,
        selection_bias=True,
    )
    expert = replace(mlp, inner=config.moe_intermediate_size, bias=False)
    shared = replace(mlp, inner=config.moe_shared_expert_intermediate_size)
    blocks: dict[str, BlockShape] = {
        "M": mamba2.shape_of(NemotronHMamba2Mixer, config, 0),
        "*": AttentionShape(*heads(config)),
        "-": mlp,
        "E": MoeShape(router, expert, shared, config.moe_latent_size, config.mlp_bias),
    }
    return ((blocks[kind],) for kind in config.hybrid_override_pattern)


FAMILY = replace(mamba2.FAMILY, layers=layers, names=NAMES)

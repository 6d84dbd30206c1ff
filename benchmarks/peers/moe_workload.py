"""The MoE workload: Qwen3-30B-A3B's widths in four layers, on fully supervised text as ragged as DENSE's samples."""

from workloads import dense_step

MOE = {
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "vocab_size": 151936,
}
MOE_MICRO_TOKENS = 16384


def moe_step(step: int) -> list[int]:
    """The lengths of one optimizer step's documents."""
    return [sample.tokens for sample in dense_step(step)]

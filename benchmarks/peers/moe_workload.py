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


def moe_flops(step: int) -> int:
    """Useful FLOPs of a step, counted as DENSE's are."""
    width, lengths = MOE["hidden_size"], moe_step(step)
    q_width, kv_width = (MOE[heads] * MOE["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    experts = MOE["num_experts"] + 3 * MOE["num_experts_per_tok"] * MOE["moe_intermediate_size"]
    linear = width * (2 * q_width + 2 * kv_width + experts)
    layer = sum(tokens * (linear + q_width * (tokens + 1)) for tokens in lengths)
    return 6 * (MOE["num_hidden_layers"] * layer + (sum(lengths) - len(lengths)) * width * MOE["vocab_size"])

"""The frozen shapes of three sizes of Qwen3.5. They train on the VLM workload's data."""

from transformers import PreTrainedConfig
from vlm_workload import TOWER, vlm_config

SMALL_TOWER = TOWER | {"deepstack_visual_indexes": []}
LARGE_TOWER = SMALL_TOWER | {"hidden_size": 1152, "depth": 27, "intermediate_size": 4304}
ALL_SIZES = {
    "vocab_size": 248320,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
TEXT_2B = ALL_SIZES | {
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "intermediate_size": 6144,
    "tie_word_embeddings": True,
}
TEXT_9B = ALL_SIZES | {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 32,
    "intermediate_size": 12288,
    "tie_word_embeddings": False,
}
TEXT_35B = ALL_SIZES | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "tie_word_embeddings": False,
}

LORA_RANK, LORA_ALPHA = 16, 32

# DELTA: the gated delta rule alone, with the heads of the two larger sizes.
DELTA_TOKENS = 32768
DELTA_KEY_HEADS, DELTA_HEADS, DELTA_HEAD_DIM = 16, 32, 128


def config_2b() -> PreTrainedConfig:
    return vlm_config(TEXT_2B, SMALL_TOWER, "qwen3_5")


def config_9b() -> PreTrainedConfig:
    return vlm_config(TEXT_9B, LARGE_TOWER, "qwen3_5")

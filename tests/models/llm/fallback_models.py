"""Tiny configs of models that train through transformers."""

from tests import tiny

PER_LAYER = {"head_dim": 16, "vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 8}
MAMBA = {"mamba_d_ssm": 64, "mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 100.0}
MODELS = {
    "falcon_h1": {**MAMBA, "embedding_multiplier": 5.0, "num_hidden_layers": 2},
    "gemma3n_text": {**PER_LAYER, "num_kv_shared_layers": 0, "num_hidden_layers": 2, "pad_token_id": 0},
    "gemma4_text": {**PER_LAYER, "global_head_dim": 16, "num_hidden_layers": 2, "pad_token_id": 0},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 30, "max_position_embeddings": 200},
}
MIXTRAL = {"intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 2}

# RADIO with a hybrid of Mamba-2 (M), mixture-of-experts (E) and attention (*) layers, from random weights.
#   motley verify recipes/hybrid-reference.yaml data.train=YOUR.jsonl --nproc 8 --shrink
#   motley train  recipes/hybrid-reference.yaml data.train=YOUR.jsonl --nproc 8
encoders:
  image:
    model: nvidia/C-RADIOv4-H
    init: random
    train: full
    image_size: 512
    projector: {merge: 2}      # 32 × 32 patches become 256 tokens
    layout: {ranks: 0-3, tp: 2, dp: 2}
llm:
  model: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16   # for its widths and tokenizer
  init: random
  config:
    hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*
    n_routed_experts: 128
    num_experts_per_tok: 6
  balance_loss: 1e-4
  router_bias_rate: 1e-3
  recompute: blocks
  layout: {ranks: 4-7, tp: 2, ep: 2}
data:
  train: data/train.jsonl
  max_length: 8192
train:
  steps: 20
  batch_size: 16
  micro_tokens: 8192
  lr: 2e-4
output: ../runs/hybrid-reference

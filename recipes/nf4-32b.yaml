# LoRA on a 32B model in 4 bits, on one card of 24 GB that drives no display.
#   motley train recipes/nf4-32b.yaml data.train=YOUR.jsonl
llm:
  model: Qwen/Qwen3-32B
  train: lora
  lora: {rank: 8, alpha: 16}
  quantize: nf4
  recompute: blocks
  offload: true
data:
  train: data/train.jsonl
  max_length: 4096
train:
  epochs: 1
  batch_size: 16
  micro_tokens: 4096
  lr: 1e-4
  save_every: 200
  keep_checkpoints: 2
output: ../runs/nf4-32b

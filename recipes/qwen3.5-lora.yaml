# LoRA on Qwen3.5-9B with images or video, on one card of 40 GB.
#   motley train recipes/qwen3.5-lora.yaml data.train=YOUR.jsonl
encoders:
  image: {max_tokens: 1024}
llm:
  model: Qwen/Qwen3.5-9B
  train: lora
  recompute: blocks
data:
  train: data/train.jsonl
  max_length: 8192
train:
  epochs: 1
  batch_size: 16
  micro_tokens: 8192
  lr: 2e-4
  save_every: 500
  keep_checkpoints: 2
output: ../runs/qwen3.5-lora

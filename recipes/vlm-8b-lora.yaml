# LoRA on Qwen3-VL-8B in bf16, with images or video, on one card of 24 GB.
#   motley train recipes/vlm-8b-lora.yaml data.train=YOUR.jsonl
encoders:
  image:
    max_tokens: 1024
    projector: {train: frozen}
llm:
  model: Qwen/Qwen3-VL-8B-Instruct
  train: lora
  recompute: blocks
  offload: true
data:
  train: data/train.jsonl
  max_length: 4096
train:
  epochs: 1
  batch_size: 16
  micro_tokens: 4096
  lr: 2e-4
  save_every: 500
  keep_checkpoints: 2
output: ../runs/vlm-8b-lora

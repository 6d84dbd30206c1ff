# LoRA on a 7B model with images, on one card of 24 GB.
#   motley train recipes/lora-24gb.yaml data.train=YOUR.jsonl
encoders:
  image:
    model: google/siglip-so400m-patch14-224
    projector: {merge: 2, lr: 1e-3}
llm:
  model: Qwen/Qwen2.5-7B-Instruct
  train: lora
  recompute: blocks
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
output: ../runs/lora-24gb

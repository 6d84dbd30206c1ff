# LoRA on a 7B model in 4 bits, on samples of up to 32,768 tokens, on one card of 24 GB.
#   motley train recipes/nf4-32k.yaml data.train=YOUR.jsonl
llm:
  model: Qwen/Qwen2.5-7B-Instruct
  train: lora
  quantize: nf4
  recompute: blocks
  offload: true
data:
  train: data/train.jsonl
  max_length: 32768
train:
  epochs: 1
  batch_tokens: 131072
  micro_tokens: 32768
  lr: 2e-4
  save_every: 200
  keep_checkpoints: 2
output: ../runs/nf4-32k

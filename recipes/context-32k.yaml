# Samples of up to 32,768 tokens on eight GPUs of 80 GB. Each pack is cut over four of them.
#   motley train recipes/context-32k.yaml data.train=YOUR.jsonl --nproc 8
encoders:
  image:
    model: google/siglip2-so400m-patch16-naflex
    max_tokens: 1024
    projector: {merge: 2}
llm:
  model: Qwen/Qwen3-8B
  recompute: blocks
  layout: {cp: 4}
data:
  train: data/train.jsonl
  max_length: 32768
train:
  epochs: 1
  batch_tokens: 524288
  micro_tokens: 32768
  lr: 1e-5
  save_every: 200
  keep_checkpoints: 2
output: ../runs/context-32k

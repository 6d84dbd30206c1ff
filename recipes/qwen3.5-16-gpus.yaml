# Qwen3.5-35B-A3B with its tower, all trained, on two machines with eight GPUs of 80 GB. On each:
#   torchrun --nnodes 2 --node-rank N --nproc-per-node 8 --master-addr FIRST -m motley train recipes/qwen3.5-16-gpus.yaml
# `motley plan recipes/qwen3.5-16-gpus.yaml --gpus 16` compares this layout with others on your data.
encoders:
  image:
    train: full
    lr: 2e-6
    max_tokens: 1024
    recompute: selective
llm:
  model: Qwen/Qwen3.5-35B-A3B
  recompute: blocks
  layout: {ep: 8}
data:
  train: data/train-*.parquet
  max_length: 8192
  on_bad_sample: skip
train:
  epochs: 1
  batch_size: 512
  micro_tokens: 24576
  lr: 1e-5
  save_every: 500
  keep_checkpoints: 3
output: ../runs/qwen3.5-16-gpus

# A 32B model and its encoder, both trained, on eight machines with eight GPUs of 80 GB. On each:
#   torchrun --nnodes 8 --node-rank N --nproc-per-node 8 --master-addr FIRST -m motley train recipes/64-gpus.yaml
# `motley plan recipes/64-gpus.yaml --gpus 64` compares this layout with others on your data.
encoders:
  image:
    model: google/siglip2-so400m-patch16-naflex
    train: full
    lr: 2e-6
    max_tokens: 1024
    projector: {merge: 2}
    recompute: blocks
    layout: {replicate: 4}
llm:
  model: Qwen/Qwen3-32B
  layout: {tp: 2, cp: 2}
data:
  train: data/train-*.parquet
  max_length: 8192
  on_bad_sample: skip
train:
  epochs: 1
  batch_size: 512
  micro_tokens: 12288
  lr: 1e-5
  save_every: 500
  keep_checkpoints: 3
output: ../runs/64-gpus

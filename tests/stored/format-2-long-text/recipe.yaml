version: 1
encoders: {}
llm:
  model: ../llm
  init: pretrained
  config: {}
  train: lora
  lora:
    rank: 1
    alpha: 32.0
  recompute: none
  layout:
    tp: 1
    cp: 1
    pp: 1
    interleave: 1
    ep: 1
    tp_plan: all
data:
  train:
  - path: ../data/long-text.jsonl
  eval: []
  columns: {}
  allow_downloads: false
  max_length: 4096
  too_long: truncate
  shuffle: false
  on_bad_sample: error
  max_bad_share: 0.5
  workers: 0
train:
  steps: 1
  batch_size: 1
  micro_tokens: 120
  lr: 0.01
  warmup: 0.0
  decay: constant
  decay_to: 0.1
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  max_grad_norm: 1.0
  max_skips: 10
  seed: 0
  precision: auto
  device: cpu
  share_gpus: false
  eval_every: 0
  save_every: 0
  save_in_background: true
  timeout: 1800.0
  tensorboard: false
output: ../format-2-long-text

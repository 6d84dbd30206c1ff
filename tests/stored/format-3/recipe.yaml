version: 1
encoders:
  image:
    model: ../encoder
    init: pretrained
    config: {}
    train: frozen
    lora:
      rank: 16
      alpha: 32.0
    layout:
      tp: 1
      cp: 1
      pp: 1
      interleave: 1
      ep: 1
      tp_plan: all
    projector:
      train: full
    prefetch: 0
llm:
  model: ../llm
  init: pretrained
  config: {}
  train: full
  lora:
    rank: 16
    alpha: 32.0
  layout:
    tp: 2
    cp: 1
    pp: 1
    interleave: 1
    ep: 2
    tp_plan: all
  quantize: none
objective:
  kind: cross_entropy
data:
  train:
  - path: ../data/data.jsonl
  eval:
  - path: ../data/data.jsonl
  columns: {}
  ignore: []
  allow_downloads: false
  template_args: {}
  shuffle: true
  on_bad_sample: error
  max_bad_share: 0.5
  workers: 0
train:
  steps: 2
  batch_size: 3
  micro_tokens: 120
  optimizer: adamw
  lr: 0.01
  warmup: 0.0
  decay: constant
  decay_to: 0.1
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  momentum: 0.95
  max_grad_norm: 1.0
  max_skips: 10
  seed: 0
  precision: auto
  device: cpu
  share_gpus: false
  eval_every: 0
  save_every: 0
  save_minutes: 10.0
  save_in_background: true
  timeout: 1800.0
  tensorboard: false
output: ../format-3

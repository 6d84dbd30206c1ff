# LLaVA's first stage: only the projector learns, from captions. Then train llava-stage-2.yaml.
#   motley train recipes/llava-stage-1.yaml data.train=YOUR_CAPTIONS.json --nproc 8
layout: auto
encoders:
  image:
    model: google/siglip-so400m-patch14-384
    feature_layer: -2
llm:
  model: Qwen/Qwen2.5-7B-Instruct
  train: frozen
data:
  train: data/captions.json
  max_length: 2048
train:
  epochs: 1
  batch_size: 256
  lr: 1e-3
  save_every: 500
  keep_checkpoints: 2
output: ../runs/llava-stage-1

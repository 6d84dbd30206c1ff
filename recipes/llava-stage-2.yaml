# LLaVA's second stage: the projector of the first and the whole LLM learn, from conversations.
#   motley train recipes/llava-stage-2.yaml data.train=YOUR_CONVERSATIONS.json --nproc 8
start_from: ../runs/llava-stage-1
layout: auto
encoders:
  image:
    model: google/siglip-so400m-patch14-384
    feature_layer: -2
    projector: {lr: 2e-5}
llm:
  model: Qwen/Qwen2.5-7B-Instruct
data:
  train: data/conversations.json
  max_length: 4096
train:
  epochs: 1
  batch_size: 128
  lr: 2e-5
  save_every: 500
  keep_checkpoints: 2
output: ../runs/llava-stage-2

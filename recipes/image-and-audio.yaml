# A model that sees and hears, on a mixture of two data sets. A sample may also have both.
#   motley train recipes/image-and-audio.yaml --nproc 8
layout: auto
encoders:
  image:
    model: google/siglip2-so400m-patch16-naflex
    max_tokens: 512                      # images keep their shape
    projector: {merge: 2, lr: 1e-4}
  audio:
    model: openai/whisper-large-v3
    projector: {merge: 4, lr: 1e-4}
llm:
  model: Qwen/Qwen3-8B
data:
  train:
    - {path: data/images.jsonl, weight: 2}
    - {path: data/speech.jsonl, weight: 1, prompt: Transcribe.}
train:
  steps: 10000
  batch_size: 128
  lr: 2e-5
  save_every: 500
  keep_checkpoints: 2
output: ../runs/image-and-audio

# Transcription, from rows with a clip and its text, on one GPU.
#   motley train recipes/speech.yaml data.train=YOUR_MANIFEST.jsonl
encoders:
  audio:
    model: openai/whisper-large-v3
    projector: {merge: 4, lr: 1e-3}      # 12.5 tokens a second
llm:
  model: Qwen/Qwen3-1.7B
  train: lora
data:
  train: data/manifest.jsonl
  prompt: Transcribe.
train:
  epochs: 1
  batch_size: 32
  micro_tokens: 4096
  lr: 1e-4
  save_every: 1000
  keep_checkpoints: 2
output: ../runs/speech

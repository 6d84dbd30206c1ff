# Preferences about images, with adapters on a small published VLM. See docs/objectives.md.
llm:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  train: lora
objective: {kind: dpo, beta: 0.1}
data:
  train: pairs.jsonl  # rows with prompt, images, chosen and rejected
  eval: 0.05
train:
  batch_size: 32  # pairs
  lr: 1e-5
  eval_every: 50
output: runs/dpo

"""Write a recipe to start from."""

import os
from pathlib import Path

from motley.errors import MotleyError
from motley.paths import local_path

RECIPE = """\
# Train with: motley train recipe.yaml        Look at the data first with: motley inspect recipe.yaml
# Any key can be set on the command line, as in train.lr=3e-4. Paths are relative to this file.
version: 1

encoders:                      # leave out to train on text alone
  image:
    model: google/siglip-base-patch16-224   # hub name or folder: SigLIP (2), CLIP, DINOv2, ViT or RADIO
    train: frozen              # frozen | lora | full
    projector:
      lr: 1e-3
      # merge: 2               # 2 × 2 patches become one token; but vLLM serves the export only without this
    # max_tokens: 512          # images keep their shape, and take up to so many tokens
  # audio: {model: openai/whisper-tiny, projector: {merge: 4}}

llm:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  train: lora                  # full | lora | frozen
  # quantize: nf4              # frozen weights in 4 bits, for a model that would not fit
  # recompute: blocks          # saves memory, for about a third more time; chosen if needed
  # layout: auto               # the planner chooses; or write one, as {tp: 2}. `motley plan` shows the options

data:
  # JSON, CSV, Parquet, tar, a folder, a glob or a hub name. Media paths are relative to the data file, as in
  # {"messages": [{"role": "user", "content": "<image>What is this?"},
  #               {"role": "assistant", "content": "A cat."}], "images": ["cat.jpg"]}
  train: data/train.jsonl
  # eval: data/test.jsonl
  # max_length: 4096           # cuts longer chats; without it, none is cut

train:
  epochs: 1                    # or steps
  batch_size: 32               # samples per update, in the whole job
  # micro_tokens: 8192         # tokens in one pack: changes memory, not the result
  lr: 1e-4
  save_every: 500              # steps; the same command resumes from the last checkpoint
  keep_checkpoints: 3

output: runs/first
"""


def init(path: str | os.PathLike[str] = "recipe.yaml") -> Path:
    """Writes a commented recipe, and returns its file: `recipe.yaml` if `path` is a folder. It never overwrites."""
    file = local_path("FILE", path)
    if file.is_dir():
        file /= "recipe.yaml"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as stream:
            stream.write(RECIPE)
    except OSError as error:
        raise MotleyError(f"{file}: cannot be written: {error.strerror}; give another name") from None
    return file

"""Teach a small language model to read handwritten digits, with the files and code of any other run."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image

from motley.engine.logging.reporter import Reporter
from motley.errors import MotleyError
from motley.paths import local_path
from motley.tasks.evaluate import Scores, evaluate
from motley.tasks.export import Exported, export
from motley.tasks.train import train

HELD_OUT = 200
QUESTION = "Which digit?"
HEADER = "# Motley's demo."
RECIPE = f"""\
{HEADER} The images are scikit-learn's copy of the UCI handwritten digits (E. Alpaydin and C. Kaynak).
encoders:
  image:
    model: facebook/dinov2-small
    image_size: 112
    feature_layer: 6           # of 12: strokes are plainer halfway up, and it takes half the time
    projector: {{merge: 4}}      # 8 × 8 patches become 4 tokens
llm:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  train: frozen                # only the projector learns
data:
  train: data/train.jsonl
  eval: data/test.jsonl
  chat_template: chat.jinja    # the model's own, less its system prompt
train:
  steps: 140
  batch_size: 8
  lr: 1e-3
  warmup: 0.1
  decay: linear
  decay_to: 0
  betas: [0.9, 0.95]
output: run
"""
TEMPLATE = """\
{% for message in messages %}<|im_start|>{{ message['role'] }}
{{ message['content'] }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}
"""


@dataclass(frozen=True)
class Demo:
    recipe: Path
    run: Path
    scores: Scores
    exported: Exported
    example: Path  # a held-out image


def demo(output: str | os.PathLike[str] = "motley-demo", *, reporter: Reporter | None = None) -> Demo:
    """Write the data and a recipe into `output`; train, evaluate and export. Run again, it resumes."""
    folder, reporter = local_path("--output", output).absolute(), reporter or Reporter()
    recipe = write_demo(folder)
    run = train(recipe, reporter=reporter)
    reporter.note("Answering held-out digits, then again with the images shuffled")
    scores = evaluate(run, reporter=reporter)
    shutil.rmtree(folder / "export", ignore_errors=True)
    example = json.loads((folder / "data" / "test.jsonl").read_text(encoding="utf-8").partition("\n")[0])["images"][0]
    return Demo(recipe, run.output, scores, export(run, folder / "export"), folder / "data" / example)


def write_demo(folder: Path) -> Path:
    """Returns the recipe. What an earlier demo wrote there is left as it is."""
    from sklearn.datasets import load_digits  # slow to import

    recipe = folder / "recipe.yaml"
    if recipe.is_file() and recipe.read_bytes().startswith(HEADER.encode()):
        return recipe
    if taken := [name for name in ("recipe.yaml", "chat.jinja", "data", "run", "export") if (folder / name).exists()]:
        raise MotleyError(f"--output: {folder} holds a {taken[0]} that the demo would overwrite; choose another folder")
    try:
        (folder / "data" / "images").mkdir(parents=True)
    except OSError as error:
        raise MotleyError(f"--output: cannot write to {folder}: {error.strerror}") from None

    digits, lines = load_digits(), []
    for number in np.random.default_rng(0).permutation(len(digits.target)):
        image = f"images/{number:04}.png"
        ink = (255 - digits.images[number] * (255 / 16)).round().astype(np.uint8)
        PIL.Image.fromarray(ink).save(folder / "data" / image)
        question = {"role": "user", "content": f"<image>{QUESTION}"}
        answer = {"role": "assistant", "content": str(digits.target[number])}
        lines.append(json.dumps({"messages": [question, answer], "images": [image]}) + "\n")
    (folder / "data" / "test.jsonl").write_text("".join(lines[:HELD_OUT]), encoding="utf-8")
    (folder / "data" / "train.jsonl").write_text("".join(lines[HELD_OUT:]), encoding="utf-8")
    (folder / "chat.jinja").write_text(TEMPLATE, encoding="utf-8")
    recipe.write_text(RECIPE, encoding="utf-8")
    return recipe

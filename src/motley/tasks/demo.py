"""Teach a small language model to read handwritten digits, with the files and code of any other run."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image

from motley import recipe as recipes
from motley.engine.eval_scores import Scores
from motley.engine.logging.reporter import Reporter
from motley.errors import MotleyError
from motley.paths import local_path
from motley.tasks.evaluate import evaluate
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
    """The result of `motley.demo`."""

    recipe: Path
    run: Path
    scores: Scores
    exported: Exported
    example: Path  # a held-out image


def demo(output: str | os.PathLike[str] = "motley-demo", *, reporter: Reporter | None = None) -> Demo:
    """Writes the data and a recipe into `output`, then trains, evaluates and exports. A second call resumes."""
    reporter = reporter or Reporter()
    folder = local_path("--output", output).absolute()
    recipe = write_demo(folder)
    if recipes.load(recipe).plugins:  # the user has named only a folder, and anyone may have written it
        raise MotleyError(f"{recipe}: names plugins, which the demo does not import; run `motley train` on it")
    run = train(recipe, reporter=reporter)
    reporter.note("Answering held-out digits, then again with the images shuffled")
    scores = evaluate(run, reporter=reporter)
    shutil.rmtree(folder / "export", ignore_errors=True)
    exported = export(run, folder / "export", dtype="fp32")  # many CPUs are slow in bf16
    return Demo(recipe, run.output, scores, exported, _first_image(folder / "data" / "test.jsonl"))


def write_demo(folder: Path) -> Path:
    """Writes the demo's files, and returns its recipe. What an earlier demo wrote there is left as it is."""
    recipe = folder / "recipe.yaml"
    if recipe.is_file() and recipe.read_bytes().startswith(HEADER.encode()):
        return recipe
    for name in ("recipe.yaml", "chat.jinja", "data", "run", "export"):
        if (folder / name).exists():
            raise MotleyError(f"--output: {folder} holds a {name} that the demo would overwrite; choose another folder")
    try:
        (folder / "data" / "images").mkdir(parents=True)
    except OSError as error:
        raise MotleyError(f"--output: cannot write to {folder}: {error.strerror}") from None
    _write_digits(folder / "data")
    (folder / "chat.jinja").write_text(TEMPLATE, encoding="utf-8")
    recipe.write_text(RECIPE, encoding="utf-8")  # last, since it marks the folder as complete
    return recipe


def _write_digits(folder: Path) -> None:
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    lines = []
    for number in np.random.default_rng(0).permutation(len(digits.target)):
        image = f"images/{number:04}.png"
        pixels = (255 - digits.images[number] * (255 / 16)).round().astype(np.uint8)  # dark ink on white
        PIL.Image.fromarray(pixels).save(folder / image)
        question = {"role": "user", "content": f"<image>{QUESTION}"}
        answer = {"role": "assistant", "content": str(digits.target[number])}
        lines.append(json.dumps({"messages": [question, answer], "images": [image]}) + "\n")
    (folder / "test.jsonl").write_text("".join(lines[:HELD_OUT]), encoding="utf-8")
    (folder / "train.jsonl").write_text("".join(lines[HELD_OUT:]), encoding="utf-8")


def _first_image(data_file: Path) -> Path:
    first_row = json.loads(data_file.read_text(encoding="utf-8").partition("\n")[0])
    return data_file.parent / first_row["images"][0]

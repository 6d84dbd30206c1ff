"""The DENSE workload of `peers/workloads.py` as a user would have it: model folders, JPEG files and a recipe."""

import json
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen2Config, SiglipVisionConfig

PEERS = Path(__file__).parent / "peers"
sys.path.insert(0, str(PEERS))
import workloads  # noqa: E402

STEPS = workloads.WARMUP_STEPS + workloads.TIMED_STEPS
END = "<end>"
# A word is a token and the template adds only the end mark, so each sample has exactly the workload's counts.
TEMPLATE = "{% for m in messages %}{{ m['content'] }} {{ '<end>' if m['role'] == 'assistant' }}{% endfor %}"


def write_workload(folder: Path, steps: int = STEPS) -> Path:
    """Returns the recipe."""
    words = [f"w{number}" for number in range(workloads.LLM["vocab_size"] - 1)]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate([*words, END])}, unk_token=END))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, chat_template=TEMPLATE).save_pretrained(
        folder / "llm"
    )
    Qwen2Config(**workloads.LLM).save_pretrained(folder / "llm")
    SiglipVisionConfig(**workloads.ENCODER).save_pretrained(folder / "encoder")

    side, lines = workloads.ENCODER["image_size"], []
    for number, sample in enumerate(sample for step in range(steps) for sample in workloads.dense_step(step)):
        rng, images = np.random.default_rng(sample.seed), [f"{number}-{at}.jpg" for at in range(sample.images)]
        for name in images:
            PIL.Image.fromarray(rng.integers(256, size=(side, side, 3), dtype=np.uint8)).save(folder / name)
        text = [words[at] for at in rng.integers(len(words), size=sample.text - 1)]
        asked = sample.text - sample.supervised
        question = {"role": "user", "content": "<image>" * sample.images + " ".join(text[:asked])}
        answer = {"role": "assistant", "content": " ".join(text[asked:])}
        lines.append(json.dumps({"messages": [question, answer], "images": images}) + "\n")
    (folder / "data.jsonl").write_text("".join(lines))

    recipe = {
        "encoders": {"image": {"model": "./encoder", "init": "random"}},
        "llm": {"model": "./llm", "init": "random"},
        "data": {"train": "data.jsonl", "shuffle": False, "cache": "cache"},
        "train": {
            "steps": steps,
            "batch_size": workloads.SAMPLES_PER_STEP,
            "micro_tokens": 16384,
            "lr": workloads.LEARNING_RATE,
            "warmup": 0,
            "decay": "constant",
            "weight_decay": 0.01,
            "max_grad_norm": workloads.MAX_GRAD_NORM,
        },
        "output": "run",
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"

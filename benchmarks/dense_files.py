"""The DENSE workload of `peers/workloads.py` as a user would have it: model folders, JPEG files and a recipe."""

import io
import json
import sys
from itertools import cycle, islice, product
from pathlib import Path
from statistics import median
from string import ascii_lowercase

import numpy as np
import PIL.Image
import yaml
from sklearn.datasets import load_sample_images
from tokenizers import pre_tokenizers
from transformers import Qwen2Config, Qwen2Tokenizer, SiglipVisionConfig

PEERS = Path(__file__).parent / "peers"
sys.path.append(str(PEERS))
import workloads  # noqa: E402

STEPS = workloads.WARMUP_STEPS + workloads.TIMED_STEPS
END = "<|endoftext|>"
# A word is a token and the template adds only the end mark, so each sample has exactly the workload's counts.
TEMPLATE = "{% for m in messages %}{{ m['content'] }}{{ eos_token if m['role'] == 'assistant' }}{% endfor %}"


def write_tokenizer(folder: Path, size: int) -> list[str]:
    """Byte-level BPE of this size. Returns its words: a space and up to four letters, one token each."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    spellings = ("".join(letters) for length in range(1, 5) for letters in product(ascii_lowercase, repeat=length))
    words = list(islice(spellings, size - len(alphabet) - 1))
    vocabulary = {token: at for at, token in enumerate([*alphabet, *(f"Ġ{word}" for word in words), END])}
    merges = [(f"Ġ{word[:-1]}", word[-1]) for word in words]
    Qwen2Tokenizer(vocab=vocabulary, merges=merges, chat_template=TEMPLATE).save_pretrained(folder)
    return [f" {word}" for word in words]


def settings(steps: int, batch_size: int, micro_tokens: int) -> dict[str, object]:
    """A recipe's `train`, with the peers' optimizer."""
    return {
        "steps": steps,
        "batch_size": batch_size,
        "micro_tokens": micro_tokens,
        "lr": workloads.LEARNING_RATE,
        "warmup": 0,
        "decay": "constant",
        "weight_decay": 0.01,
        "max_grad_norm": workloads.MAX_GRAD_NORM,
    }


def speed(rates: list[float]) -> dict[str, object]:
    """The median and range of the steps' tokens a second, after the warm-up."""
    timed = rates[workloads.WARMUP_STEPS :]
    return {"tokens_per_s": round(median(timed)), "tokens_per_s_range": [round(min(timed)), round(max(timed))]}


def photographs() -> list[bytes]:
    """scikit-learn's two sample photographs as JPEG files: as they are (640 × 427), and enlarged to 2 megapixels."""
    files = []
    for pixels, size in product(load_sample_images().images, [(640, 427), (1728, 1152)]):
        PIL.Image.fromarray(pixels).resize(size).save(file := io.BytesIO(), "JPEG", quality=92)
        files.append(file.getvalue())
    return files


def write_workload(folder: Path, steps: int = STEPS, photos: bool = False) -> Path:
    """Returns the recipe."""
    words = write_tokenizer(folder / "llm", workloads.LLM["vocab_size"])
    Qwen2Config(**workloads.LLM).save_pretrained(folder / "llm")
    SiglipVisionConfig(**workloads.ENCODER).save_pretrained(folder / "encoder")

    side, lines, shots = workloads.ENCODER["image_size"], [], cycle(photographs()) if photos else None
    for number, sample in enumerate(sample for step in range(steps) for sample in workloads.dense_step(step)):
        rng, images = np.random.default_rng(sample.seed), [f"{number}-{at}.jpg" for at in range(sample.images)]
        for name in images:
            if shots:
                (folder / name).write_bytes(next(shots))
            else:
                PIL.Image.fromarray(rng.integers(256, size=(side, side, 3), dtype=np.uint8)).save(folder / name)
        text = [words[at] for at in rng.integers(len(words), size=sample.text - 1)]
        asked = sample.text - sample.supervised
        question = {"role": "user", "content": "<image>" * sample.images + "".join(text[:asked])}
        answer = {"role": "assistant", "content": "".join(text[asked:])}
        lines.append(json.dumps({"messages": [question, answer], "images": images}) + "\n")
    (folder / "data.jsonl").write_text("".join(lines))

    recipe = {
        "encoders": {"image": {"model": "./encoder", "init": "random"}},
        "llm": {"model": "./llm", "init": "random"},
        "data": {"train": "data.jsonl", "shuffle": False, "cache": "cache"},
        "train": settings(steps, workloads.SAMPLES_PER_STEP, 16384),
        "output": "run",
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"

"""Workloads as a user would have them: model folders, data files and a recipe."""

import io
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import cycle, islice, product
from pathlib import Path
from statistics import median
from string import ascii_lowercase
from typing import Any

import numpy as np
import PIL.Image
import yaml
from sklearn.datasets import load_sample_images
from tokenizers import pre_tokenizers
from transformers import (
    NemotronHConfig,
    PreTrainedConfig,
    Qwen2Config,
    Qwen2Tokenizer,
    Qwen3MoeConfig,
    SiglipVisionConfig,
)

from motley.recipe.files import put_value

PEERS = Path(__file__).parent / "peers"
sys.path.append(str(PEERS))
import workloads  # noqa: E402
from moe_workload import MOE, MOE_MICRO_TOKENS, moe_flops, moe_step  # noqa: E402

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


def speed(steps: list[dict[str, Any]]) -> dict[str, object]:
    """The median and range of the steps' tokens a second, after the warm-up."""
    timed = [step["tokens_per_s"] for step in steps[workloads.WARMUP_STEPS :]]
    return {"tokens_per_s": round(median(timed)), "tokens_per_s_range": [round(min(timed)), round(max(timed))]}


def photographs() -> list[bytes]:
    """scikit-learn's two sample photographs as JPEG files: as they are (640 × 427), and enlarged to 2 megapixels."""
    files = []
    for pixels, size in product(load_sample_images().images, [(640, 427), (1728, 1152)]):
        PIL.Image.fromarray(pixels).resize(size).save(file := io.BytesIO(), "JPEG", quality=92)
        files.append(file.getvalue())
    return files


@dataclass(frozen=True)
class Workload:
    llm: PreTrainedConfig
    step: Callable[[int], list[workloads.Sample]]
    micro_tokens: int
    encoder: SiglipVisionConfig | None = None
    all_supervised: bool = False
    overrides: list[str] = field(default_factory=list)

    def write(self, folder: Path, steps: int = STEPS, photos: bool = False) -> Path:
        """Returns the recipe, which has the peers' optimizer."""
        words = write_tokenizer(folder / "llm", self.llm.vocab_size)
        self.llm.save_pretrained(folder / "llm")
        samples = [own for step in range(steps) for own in self.step(step)]
        shots = cycle(photographs() if photos else [b""])
        with (folder / "data.jsonl").open("w") as file:
            for number, sample in enumerate(samples):
                rng, images = np.random.default_rng(sample.seed), [f"{number}-{at}.jpg" for at in range(sample.images)]
                for name in images:
                    # What follows a JPEG's end is ignored, but keeps a cache from taking all photographs for four.
                    (folder / name).write_bytes((next(shots) or self._noise(rng)) + name.encode())
                text = [words[at] for at in rng.integers(len(words), size=sample.text - 1)]
                asked = 0 if self.all_supervised else sample.text - sample.supervised
                question = {"role": "user", "content": "<image>" * sample.images + "".join(text[:asked])}
                answer = {"role": "assistant", "content": "".join(text[asked:])}
                messages = [question, answer] if question["content"] else [answer]
                print(json.dumps({"messages": messages, "images": images}), file=file)

        longest = max(own.tokens for own in samples)
        data = {"train": "data.jsonl", "shuffle": False, "cache": "cache", "max_length": longest}
        train = {"steps": steps, "batch_size": len(self.step(0)), "micro_tokens": self.micro_tokens}
        train |= {"lr": workloads.LEARNING_RATE, "warmup": 0, "decay": "constant", "weight_decay": 0.01}
        recipe = {"llm": {"model": "./llm", "init": "random"}, "data": data, "train": train, "output": "run"}
        if self.encoder:
            self.encoder.save_pretrained(folder / "encoder")
            recipe["encoders"] = {"image": {"model": "./encoder", "init": "random"}}
        for override in [f"train.max_grad_norm={workloads.MAX_GRAD_NORM}", *self.overrides]:
            put_value(recipe, *override.split("="))
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        return folder / "recipe.yaml"

    def _noise(self, rng: np.random.Generator) -> bytes:
        side = self.encoder.image_size
        PIL.Image.fromarray(rng.integers(256, size=(side, side, 3), dtype=np.uint8)).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()


def texts(lengths: Callable[[int], list[int]]) -> Callable[[int], list[workloads.Sample]]:
    return lambda step: [workloads.Sample(0, length, 1000 * step + at) for at, length in enumerate(lengths(step))]


def _hybrid(tokens: int) -> Workload:
    recompute = ["llm.recompute=blocks"] * workloads.HYBRID_CHECKPOINTING[tokens]
    return Workload(NemotronHConfig(**workloads.HYBRID), texts(lambda _: [tokens]), tokens, None, True, recompute)


WORKLOADS = {  # those of the peers
    "dense": Workload(
        Qwen2Config(**workloads.LLM), workloads.dense_step, 14336, SiglipVisionConfig(**workloads.ENCODER)
    ),
    **{f"hybrid-{tokens}": _hybrid(tokens) for tokens in workloads.HYBRID_CHECKPOINTING},
    "moe": Workload(Qwen3MoeConfig(**MOE), texts(moe_step), MOE_MICRO_TOKENS, all_supervised=True),
}
WORKLOADS["dense-fp8"] = replace(WORKLOADS["dense"], micro_tokens=24576, overrides=["train.precision=fp8"])
FLOPS: dict[str, Callable[[int], int]] = {  # useful ones, of the step with this number
    **dict.fromkeys(["dense", "dense-fp8"], workloads.model_flops),
    **{f"hybrid-{n}": lambda _, tokens=n: workloads.hybrid_flops(tokens) for n in workloads.HYBRID_CHECKPOINTING},
    "moe": moe_flops,
}


def figures(workload: str, steps: list[dict[str, Any]]) -> dict[str, object]:
    flop_rates = [FLOPS[workload](number) * step["tokens_per_s"] / step["tokens"] for number, step in enumerate(steps)]
    return {
        **speed(steps),
        "model_tflops": round(median(flop_rates[workloads.WARMUP_STEPS :]) / 1e12, 1),
        "peak_gib": round(steps[-1]["peak_gib"], 1),
        "first_loss": round(steps[0]["loss"], 4),
        "last_loss": round(steps[-1]["loss"], 4),
    }


def compile_into(folder: Path) -> None:
    """With empty caches there, a first step takes what it does on a new machine."""
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "TRITON_CACHE_DIR": f"{folder}/triton"}

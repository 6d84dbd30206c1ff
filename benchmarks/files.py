"""Workloads as a user would have them: model folders, data files and a recipe."""

import io
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import cycle, product
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import PIL.Image
import torch
import yaml
from sklearn.datasets import load_sample_images
from transformers import NemotronHConfig, PreTrainedConfig, Qwen2Config, Qwen3MoeConfig, SiglipVisionConfig

from motley.models.blueprint import Box, Fill, Shape, extent
from motley.recipe.files import put_value

PEERS = Path(__file__).parent / "peers"
sys.path.append(str(PEERS))
import qwen3_5_workload as qwen3_5  # noqa: E402
import vlm_workload  # noqa: E402
from on_disk import word_tokenizer, write_rows, write_vlm  # noqa: E402

import workloads  # noqa: E402
from moe_workload import MOE, MOE_MICRO_TOKENS, moe_flops, moe_step  # noqa: E402

STEPS = workloads.WARMUP_STEPS + workloads.TIMED_STEPS
LONGEST_VLM_SAMPLE = 16384  # in tokens: a bound that no sample reaches
FROZEN_TOWER = ["encoders.image.train=frozen", "encoders.image.projector.train=frozen"]  # as Unsloth has it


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
    steps: int = STEPS

    def write(self, folder: Path, steps: int = STEPS, photos: bool = False) -> Path:
        """Returns the recipe."""
        tokenizer, words = word_tokenizer(self.llm.vocab_size)
        tokenizer.save_pretrained(folder / "llm")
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

        overrides = [f"data.max_length={max(own.tokens for own in samples)}", *self.overrides]
        if self.encoder:
            self.encoder.save_pretrained(folder / "encoder")
            overrides = ["encoders.image.model=./encoder", "encoders.image.init=random", *overrides]
        return _write_recipe(folder, steps, len(self.step(0)), self.micro_tokens, overrides)

    def _noise(self, rng: np.random.Generator) -> bytes:
        side = self.encoder.image_size
        PIL.Image.fromarray(rng.integers(256, size=(side, side, 3), dtype=np.uint8)).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()


@dataclass(frozen=True)
class VlmWorkload:
    """A published Qwen3-VL or Qwen3.5. All of it trains, unless the overrides say otherwise."""

    step: Callable[[int], list[Any]]
    micro_tokens: int
    text: dict[str, Any] = field(default_factory=vlm_workload.TEXT.copy)
    tower: dict[str, Any] = field(default_factory=vlm_workload.TOWER.copy)
    model_type: str = "qwen3_vl"
    overrides: list[str] = field(default_factory=list)
    steps: int = STEPS
    write_rows: Callable[..., list[dict[str, Any]]] = write_rows  # of what `step` gives

    @property
    def llm(self) -> PreTrainedConfig:
        return vlm_workload.vlm_config(self.text, self.tower, self.model_type)

    def write(self, folder: Path, steps: int = STEPS) -> Path:
        """Returns the recipe."""
        words = write_vlm(folder / "llm", self.llm)
        rows = self.write_rows(folder, [sample for step in range(steps) for sample in self.step(step)], words)
        (folder / "data.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        tower = ["encoders.image.train=full", "encoders.image.init=random"]
        overrides = [f"data.max_length={LONGEST_VLM_SAMPLE}", *tower, *self.overrides]
        return _write_recipe(folder, steps, len(self.step(0)), self.micro_tokens, overrides)


def _write_recipe(folder: Path, steps: int, batch_size: int, micro_tokens: int, overrides: list[str]) -> Path:
    """It has the peers' optimizer."""
    data = {"train": "data.jsonl", "shuffle": False, "cache": "cache"}
    train = {"steps": steps, "batch_size": batch_size, "micro_tokens": micro_tokens}
    train |= {"lr": workloads.LEARNING_RATE, "warmup": 0, "decay": "constant", "weight_decay": 0.01}
    recipe = {"llm": {"model": "./llm", "init": "random"}, "data": data, "train": train, "output": "run"}
    for override in [f"train.max_grad_norm={workloads.MAX_GRAD_NORM}", *overrides]:
        put_value(recipe, *override.split("="))
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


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
    "vlm": VlmWorkload(vlm_workload.vlm_step, 16384),
    "video": VlmWorkload(
        vlm_workload.video_step,
        16384,
        overrides=[f"encoders.image.max_tokens={vlm_workload.VIDEO_MAX_TOKENS}"],
        steps=vlm_workload.VIDEO_STEPS,
    ),
    "qwen3.5-2b": VlmWorkload(vlm_workload.vlm_step, 16384, qwen3_5.TEXT_2B, qwen3_5.SMALL_TOWER, "qwen3_5"),
    "qwen3.5-9b-lora": VlmWorkload(
        vlm_workload.vlm_step,
        5120,
        qwen3_5.TEXT_9B,
        qwen3_5.LARGE_TOWER,
        "qwen3_5",
        overrides=["llm.train=lora", "llm.offload=true", *FROZEN_TOWER],
    ),
}
WORKLOADS["dense-fp8"] = replace(WORKLOADS["dense"], micro_tokens=24576, overrides=["train.precision=fp8"])
WORKLOADS["dense-muon"] = replace(WORKLOADS["dense"], overrides=["train.optimizer=muon"])
FLOPS: dict[str, Callable[[int], int]] = {  # useful ones, of the step with this number
    **dict.fromkeys(["dense", "dense-fp8", "dense-muon"], workloads.model_flops),
    **{f"hybrid-{n}": lambda _, tokens=n: workloads.hybrid_flops(tokens) for n in workloads.HYBRID_CHECKPOINTING},
    "moe": moe_flops,
    "vlm": vlm_workload.vlm_flops,
}


def model_tflops(workload: str, steps: list[dict[str, Any]]) -> float | None:
    if workload not in FLOPS:
        return None
    flop_rates = [FLOPS[workload](number) * step["tokens_per_s"] / step["tokens"] for number, step in enumerate(steps)]
    return round(median(flop_rates[workloads.WARMUP_STEPS :]) / 1e12, 1)


def data_wait_share(steps: list[dict[str, Any]]) -> float:
    """Of the second half of the steps, since the workers begin with a lead."""
    later = steps[len(steps) // 2 :]
    return sum(step["data_wait_s"] for step in later) / sum(step["tokens"] / step["tokens_per_s"] for step in later)


def figures(workload: str, steps: list[dict[str, Any]]) -> dict[str, object]:
    return {
        **speed(steps),
        "model_tflops": model_tflops(workload, steps),
        "data_wait_share": round(data_wait_share(steps), 4),
        "peak_gib": round(steps[-1]["peak_gib"], 1),
        "first_loss": round(steps[0]["loss"], 4),
        "last_loss": round(steps[-1]["loss"], 4),
    }


@cache
def _normal_values(std: float) -> torch.Tensor:
    return (std * torch.randn(2**22 + 1, generator=torch.Generator().manual_seed(0))).bfloat16()


def repeated_normal(_shape: Shape, std: float, seed: int) -> Fill:
    """Weights that repeat one draw, each from another place. Drawing all of a 32B model's takes longer than its run."""

    def fill(box: Box) -> torch.Tensor:
        shape = torch.Size(extent(box))
        values = _normal_values(std).roll(seed % len(_normal_values(std)))
        return values.repeat(shape.numel() // len(values) + 1)[: shape.numel()].view(shape)

    return fill


with_quick_weights = patch("motley.models.blueprint.normal", repeated_normal)

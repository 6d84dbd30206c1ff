"""Fine-tuning on one card: LoRA on Qwen2.5-7B's shape beside Unsloth, and the recipes for 24 GB under a cap of 23 GiB.

All models have random weights, at their real shapes.
"""

import argparse
import json
import operator
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
import yaml
from files import VlmWorkload, Workload, texts, vlm_workload, with_quick_weights, workloads
from speed import run, unsloth
from transformers import PreTrainedConfig, Qwen3Config, SiglipVisionConfig
from turns import Turn, in_turns, shallow

from motley import recipe as recipes
from motley.engine.auto_layout import predictor_for
from motley.engine.job import Job
from motley.engine.logging.reporter import Silent
from motley.engine.prepare import prepare
from motley.hardware.machine import read_hardware
from motley.kernels.triton_operator import HOPPER_KERNELS
from motley.recipe.files import inline

from lora_workload import DOCUMENT, STEPS, chat_step, config_7b, document_step  # isort: skip

RECIPES = Path(__file__).parents[1] / "recipes"
CAP_GIB = 23
CAPPED_STEPS = 3
CAPPED_BATCH = 3  # packs: by the third, gradients are sums in fp32
LONG_DOCUMENT = 32768
QWEN3 = {"head_dim": 128, "num_key_value_heads": 8, "vocab_size": 151936, "tie_word_embeddings": False}
QWEN3_8B = QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
QWEN3_32B = QWEN3 | {
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
}
TOWER_8B = {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "deepstack_visual_indexes": [8, 16, 24]}
SO400M = SiglipVisionConfig(**workloads.ENCODER)


def lora(step: Callable[[int], list[workloads.Sample]], micro_tokens: int, *overrides: str) -> Workload:
    settings = ["llm.train=lora", *overrides]
    all_supervised = step is document_step
    return Workload(config_7b(), step, micro_tokens, all_supervised=all_supervised, overrides=settings, steps=STEPS)


def with_photographs(step: int) -> list[vlm_workload.VlmSample]:
    """Each has two of the most tokens that the recipe allows, and text up to 4,096 tokens."""
    photo = vlm_workload.Photo(32, 32, (1024, 1024))
    text = DOCUMENT - 2 * (photo.tokens + 2)
    return [vlm_workload.VlmSample((photo, photo), text, 1000 * step + at) for at in range(CAPPED_BATCH + 1)]


def with_an_image(step: int) -> list[workloads.Sample]:
    text = DOCUMENT - workloads.TOKENS_PER_IMAGE // 4  # the recipe merges 2 × 2 patches
    return [workloads.Sample(1, text, 1000 * step + at) for at in range(CAPPED_BATCH)]


def long_texts(config: PreTrainedConfig, tokens: int) -> Workload:
    return Workload(config, texts(lambda _: [tokens] * CAPPED_BATCH), tokens, all_supervised=True, steps=CAPPED_STEPS)


BESIDE_UNSLOTH = {  # Unsloth's recomputation offloads too
    "plain": lora(document_step, DOCUMENT),
    "recomputed": lora(document_step, DOCUMENT, "llm.offload=true"),
    "nf4": lora(document_step, DOCUMENT, "llm.offload=true", "llm.quantize=nf4"),
    "ragged": lora(chat_step, 16384),
}
CAPPED = {  # by the names of their recipes
    "nf4-32b": long_texts(Qwen3Config(**QWEN3_32B), DOCUMENT),
    "vlm-8b-lora": VlmWorkload(with_photographs, DOCUMENT, QWEN3_8B, vlm_workload.TOWER | TOWER_8B, steps=CAPPED_STEPS),
    "nf4-32k": long_texts(config_7b(), LONG_DOCUMENT),
    "lora-24gb": Workload(config_7b(), with_an_image, DOCUMENT, SO400M, steps=CAPPED_STEPS),
}
CASES = BESIDE_UNSLOTH | CAPPED


def job_of(name: str, workload: Workload | VlmWorkload, folder: Path, steps: int, overrides: list[str]) -> Job:
    """A capped case is its shipped recipe, with the workload's model and data."""
    folder.mkdir()
    recipe = workload.write(folder, steps)
    if name in CAPPED:
        written = yaml.safe_load(recipe.read_text())
        own = {"llm.model": str(folder / "llm"), "llm.init": "random", "output": str(folder / "run")}
        own |= {"data.train": str(folder / "data.jsonl"), "data.cache": str(folder / "cache")}
        own |= {"train.steps": steps, "train.batch_size": written["train"]["batch_size"]}
        if isinstance(workload, VlmWorkload):
            own["encoders.image.init"] = "random"
        elif workload.encoder:
            own |= {"encoders.image.model": str(folder / "encoder"), "encoders.image.init": "random"}
        overrides = [*(f"{key}={inline(value)}" for key, value in own.items()), *overrides]
        recipe = RECIPES / f"{name}.yaml"
    return prepare(recipes.load(recipe, overrides), 1, Silent())[0]


@with_quick_weights
def motley(name: str, overrides: list[str], profiled: bool, turn: Turn) -> None:
    workload = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        job = job_of(name, workload, Path(folder) / "whole", workload.steps + 1, overrides)
        small = job_of(name, shallow(workload), Path(folder) / "shallow", 2, overrides)
        planned = predictor_for(job.assembly, job.train, read_hardware("h100")).predict(job.setup())
        with turn.after(lambda: run(small, 2)):
            if name in CAPPED:
                torch.cuda.set_per_process_memory_fraction(CAP_GIB * 2**30 / torch.cuda.mem_get_info()[1])
            steps, kernels = run(job, workload.steps, profiled)
            reserved = torch.cuda.max_memory_reserved()
    rates = [round(step["tokens_per_s"]) for step in steps[1 if name in CAPPED else workloads.WARMUP_STEPS :]]
    line = {
        "trainer": "motley",
        "case": name,
        "tokens_per_s": round(median(rates)),
        "tokens_per_s_range": [min(rates), max(rates)],
        "longest_sample": int(job.train.tokens.max()),
        "peak_gib": round(steps[-1]["peak_gib"], 1),
        "reserved_gib": round(reserved / 2**30, 1),
        "planned_gib": round(planned.peak_gib, 1),
        "planned_tokens_per_s": round(planned.tokens_per_s),
        "first_loss": round(steps[0]["loss"], 4),
        "last_loss": round(steps[-1]["loss"], 4),
        "hopper_kernels": os.environ.get(HOPPER_KERNELS) != "0",
        "card": torch.cuda.get_device_name(),
        "kernels_ms": kernels,
    }
    print(json.dumps(line), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--peers", nargs="*", help=f"those that Unsloth runs, of {', '.join(BESIDE_UNSLOTH)}")
    parser.add_argument("--set", nargs="+", default=[], help="overrides of Motley's recipes")
    parser.add_argument("--other-cards", action="store_true", help="take the paths of cards that are not Hopper")
    parser.add_argument("--profile", action="store_true", help="list the kernels that Motley spends most time in")
    args = parser.parse_args()
    with_peers = [name for name in args.cases if name in BESIDE_UNSLOTH] if args.peers is None else args.peers
    if unknown := (set(args.cases) - set(CASES)) | (set(with_peers) - set(BESIDE_UNSLOTH)):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if args.other_cards:
        os.environ[HOPPER_KERNELS] = "0"
    with tempfile.TemporaryDirectory() as model:
        ours = [(motley, name, args.set, args.profile) for name in args.cases]
        in_turns(operator.call, ours + [(unsloth, ["lora_unsloth.py", name, model]) for name in with_peers])


if __name__ == "__main__":
    main()

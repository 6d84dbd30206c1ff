"""The planner's step time and peak memory beside measured ones, on one GPU.

The paces in `planner/cost/blocks.py` are fitted to the `fitted` recipes. The `unseen` ones check them.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import transformers
from files import WORKLOADS, Workload, texts, with_quick_weights, workloads
from turns import Turn, in_turns, job_of, shallow

from motley.engine.auto_layout import Planning
from motley.engine.job import Job
from motley.engine.runtime.launch_info import LaunchInfo
from motley.hardware.machine import local_hardware
from motley.tasks.bench import WARM_UP, measure

TIMED = 4
OVERRIDES = ["data.workers=2"]
RECOMPUTED = ["llm.recompute=blocks"]


def ragged(samples: int, median: int, most: int) -> Callable[[int], list[workloads.Sample]]:
    return texts(
        lambda step: (
            np.random.default_rng(step).lognormal(np.log(median), 0.8, samples).clip(32, most).astype(int).tolist()
        )
    )


def decoder(
    kind: str, width: int, layers: int, heads: int, kv_heads: int, inner: int, **more: object
) -> transformers.PreTrainedConfig:
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    sizes |= {"intermediate_size": inner} | ({"num_hidden_layers": layers} if layers else {})
    return transformers.AutoConfig.for_model(kind, **sizes, **more)


def half_of_dense(step: int) -> list[workloads.Sample]:
    return workloads.dense_step(step + 100)[:48]


SIGLIP_LARGE = transformers.SiglipVisionConfig(
    hidden_size=1024, num_attention_heads=16, intermediate_size=4096, patch_size=14
)
QWEN = decoder("qwen2", 2048, 12, 16, 2, 11008)
MISTRAL = decoder("mistral", 3072, 10, 24, 8, 8192, sliding_window=None, tie_word_embeddings=True, vocab_size=131072)
MOE = decoder(
    "qwen3_moe", 2560, 4, 20, 4, 4096, num_experts=48, num_experts_per_tok=4, moe_intermediate_size=1280, head_dim=128
)
NANO = {"mamba_num_heads": 64, "n_routed_experts": 32, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
HYBRID_MOE = decoder(
    "nemotron_h",
    2688,
    0,
    32,
    2,
    1856,
    hybrid_override_pattern="MEMEM*EM",
    moe_shared_expert_intermediate_size=3712,
    **NANO,
)
HYBRID = decoder(
    "nemotron_h", 3072, 0, 24, 8, 12288, hybrid_override_pattern="M-M*-M-M-M*-", mamba_num_heads=96, vocab_size=65536
)

FITTED = {name: workload for name, workload in WORKLOADS.items() if isinstance(workload, Workload)} | {
    "lora": Workload(QWEN, ragged(24, 900, 4096), 8192, overrides=["llm.train=lora"]),
    "dense with images, lora": Workload(MISTRAL, half_of_dense, 16384, SIGLIP_LARGE, overrides=["llm.train=lora"]),
    "all trained": Workload(
        QWEN, half_of_dense, 8192, WORKLOADS["dense"].encoder, overrides=["encoders.image.train=full", *RECOMPUTED]
    ),
}
UNSEEN = {
    "dense": Workload(decoder("llama", 2560, 14, 20, 4, 9728, vocab_size=100352), ragged(36, 800, 4096), 10240),
    "dense, recomputed": Workload(
        decoder("qwen3", 5120, 4, 40, 8, 17408), ragged(12, 2400, 8192), 20480, overrides=RECOMPUTED
    ),
    "dense with images": Workload(MISTRAL, half_of_dense, 12288, SIGLIP_LARGE, overrides=["encoders.image.train=full"]),
    "dense, lora": Workload(
        decoder("qwen2", 3584, 8, 28, 4, 18944), ragged(24, 1000, 4096), 12288, overrides=["llm.train=lora"]
    ),
    "moe": Workload(MOE, ragged(56, 700, 4096), 14336),
    "moe, recomputed": Workload(MOE, ragged(36, 1400, 8192), 24576, overrides=RECOMPUTED),
    "hybrid": Workload(HYBRID, ragged(20, 1200, 8192), 12288),
    "hybrid moe, recomputed": Workload(HYBRID_MOE, ragged(28, 1300, 8192), 20480, overrides=RECOMPUTED),
}
SETS = {"fitted": FITTED, "unseen": UNSEEN}


def compared(job: Job, tokens_per_s: float, peak_gib: float) -> dict[str, float]:
    """Steps differ in their tokens, so times are for the predicted steps' tokens."""
    hardware = local_hardware(job.recipe.train, "cuda")
    predicted = Planning(job.assembly, job.train, hardware).predictor.predict(job.setup())
    step_s = predicted.step_s * predicted.tokens_per_s / tokens_per_s
    figures = {"step_s": step_s, "predicted_s": predicted.step_s, "time_off": predicted.step_s / step_s - 1}
    figures |= {
        "peak_gib": peak_gib,
        "predicted_gib": predicted.peak_gib,
        "memory_off": predicted.peak_gib / peak_gib - 1,
    }
    return {name: round(figure, 3) for name, figure in figures.items()}


@with_quick_weights
def one(group: str, name: str, turn: Turn) -> None:
    with tempfile.TemporaryDirectory() as folder:
        workload = SETS[group][name]
        job = job_of(workload, Path(folder) / "whole", WARM_UP + TIMED, OVERRIDES)
        small = job_of(shallow(workload), Path(folder) / "shallow", WARM_UP + TIMED, OVERRIDES)
        with turn.after(lambda: measure(small, LaunchInfo())):
            tokens_per_s, _, peak_gib = measure(job, LaunchInfo())
        print(json.dumps({"set": group, "recipe": name, **compared(job, tokens_per_s, peak_gib)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=list(SETS), nargs="?", default="unseen")
    parser.add_argument("--only", nargs="+", help="recipes of the set")
    args = parser.parse_args()
    in_turns(one, [(args.set, name) for name in args.only or SETS[args.set]])


if __name__ == "__main__":
    main()

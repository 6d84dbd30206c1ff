"""The planner's table of what trains on one card, on samples of 4,096 tokens. It needs no GPU."""

import tempfile
from pathlib import Path

from files import Workload, texts
from transformers import AutoConfig, PreTrainedConfig
from turns import job_of

from motley.engine.auto_layout import predictor_for
from motley.hardware.machine import USABLE, read_hardware

TOKENS = 4096
CARDS = {16: 15.7, 24: 23.6, 48: 47.4, 80: 79.2}  # from the GB that a card is sold with to the GiB that it has
METHODS = {"full": [], "LoRA": ["llm.train=lora"], "nf4": ["llm.train=lora", "llm.quantize=nf4"]}


def shape(kind: str, width: int, inner: int, layers: int, heads: int, **more: object) -> PreTrainedConfig:
    sizes = {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }
    usual = {"head_dim": 128, "num_key_value_heads": 8, "vocab_size": 151936}
    return AutoConfig.for_model(kind, **sizes, **(usual | more))


EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "num_key_value_heads": 4}
MODELS = {
    "Qwen3-0.6B": shape("qwen3", 1024, 3072, 28, 16, tie_word_embeddings=True),
    "Qwen3-1.7B": shape("qwen3", 2048, 6144, 28, 16, tie_word_embeddings=True),
    "Qwen3-4B": shape("qwen3", 2560, 9728, 36, 32, tie_word_embeddings=True),
    "Qwen3-8B": shape("qwen3", 4096, 12288, 36, 32),
    "Qwen3-14B": shape("qwen3", 5120, 17408, 40, 40),
    "Qwen3-30B-A3B": shape("qwen3_moe", 2048, 6144, 48, 32, **EXPERTS),
    "Qwen3-32B": shape("qwen3", 5120, 25600, 64, 64),
    "Llama 3.3 70B": shape("llama", 8192, 28672, 80, 64, vocab_size=128256),
}


def least_gib(config: PreTrainedConfig, overrides: list[str]) -> float:
    workload = Workload(config, texts(lambda _: [TOKENS] * 4), TOKENS, all_supervised=True)
    with tempfile.TemporaryDirectory() as folder:
        job = job_of(workload, Path(folder) / "job", 1, ["llm.offload=true", *overrides])
        return predictor_for(job.assembly, job.train, read_hardware("a100")).predict(job.setup()).peak_gib


def main() -> None:
    header = ["Model", *(f"GiB, {method}" for method in METHODS), *(f"{gb} GB" for gb in CARDS)]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name, config in MODELS.items():
        peaks = {method: least_gib(config, overrides) for method, overrides in METHODS.items()}
        best = [next((method for method in peaks if peaks[method] <= USABLE * gib), "no") for gib in CARDS.values()]
        print(f"| {' | '.join([name, *(f'{peak:.1f}' for peak in peaks.values()), *best])} |", flush=True)


if __name__ == "__main__":
    main()

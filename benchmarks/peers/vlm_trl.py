"""Training throughput of TRL's `SFTTrainer` on the VLM workload, from JPEG files.

Its manual shows `SFTConfig(max_length=None)`: padded microbatches of 8, SDPA, autocast and gradient checkpointing.
Beyond the workload's own settings it gets two more, in its favour. It has as many data workers as Motley has. And SDPA
does not use cuDNN, which plans anew for each size of image: with it, a step can take over half a minute.
For Qwen3.5, transformers takes the delta rule from fla-core if that is installed.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
import torch
import trl
from on_disk import write_rows, write_vlm
from qwen3_5_workload import config_2b
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    PreTrainedConfig,
    PreTrainedModel,
    PrinterCallback,
    Trainer,
    TrainerCallback,
)
from vlm_workload import SAMPLES_PER_STEP, vlm_config, vlm_flops, vlm_step

import measure
import workloads

DATA_WORKERS = 8
CONFIGS = {"qwen3-vl": vlm_config, "qwen3.5": config_2b}

huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report each trainer that is made


class StepClock(TrainerCallback):
    """Times each step from the end of the one before."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.last_end = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        torch.cuda.synchronize()
        end = time.perf_counter()
        self.times.append(end - self.last_end)
        self.last_end = end
        if len(self.times) == workloads.WARMUP_STEPS:
            torch.cuda.reset_peak_memory_stats()
        print(f"TRL's step {len(self.times)}: {self.times[-1]:.1f} s", file=sys.stderr, flush=True)


def dataset_of(rows: list[dict[str, Any]]) -> datasets.Dataset:
    return datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))


def random_model(config: PreTrainedConfig) -> PreTrainedModel:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForImageTextToText.from_config(config, dtype=torch.float32)


def shared_settings(folder: Path, steps: int, batch_size: int) -> dict[str, Any]:
    """Of any of TRL's trainers."""
    return {
        "max_length": None,
        "dataloader_num_workers": DATA_WORKERS,
        "gradient_accumulation_steps": batch_size // trl.SFTConfig.per_device_train_batch_size,
        "train_sampling_strategy": "sequential",
        "max_steps": steps,
        "learning_rate": workloads.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": workloads.MAX_GRAD_NORM,
        "output_dir": str(folder / "run"),
        "save_strategy": "no",
        "logging_first_step": True,
        "disable_tqdm": True,
    }


def step_times(trainer: Trainer) -> list[float]:
    """Trains."""
    multiprocessing.set_start_method("fork", force=True)  # as in a script of its own, also where this one was spawned
    torch.backends.cuda.enable_cudnn_sdp(False)
    clock = StepClock()
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(clock)
    trainer.train()
    return clock.times


def trainer_of(config: PreTrainedConfig, folder: Path, steps: int) -> trl.SFTTrainer:
    words = write_vlm(folder / "llm", config)
    rows = write_rows(folder, [sample for step in range(steps) for sample in vlm_step(step)], words)
    settings = trl.SFTConfig(**shared_settings(folder, steps, SAMPLES_PER_STEP))
    processor = AutoProcessor.from_pretrained(folder / "llm")
    return trl.SFTTrainer(random_model(config), settings, train_dataset=dataset_of(rows), processing_class=processor)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=list(CONFIGS), default="qwen3-vl")
    parser.add_argument("--timed-steps", type=int, default=workloads.TIMED_STEPS)
    args = parser.parse_args()
    numbers = range(workloads.WARMUP_STEPS + args.timed_steps)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_of(CONFIGS[args.model](), Path(folder), len(numbers))
        times = step_times(trainer)

    tokens = [sum(sample.tokens for sample in vlm_step(number)) for number in numbers]
    flops = [vlm_flops(number) for number in numbers] if args.model == "qwen3-vl" else None
    rates = measure.rates(times, tokens, flops)
    first = trainer.state.log_history[0]
    assert first["num_tokens"] == tokens[0], "TRL's first step is not the workload's"
    measure.report(peer="trl", model=args.model, **rates, first_loss=round(first["loss"], 4), trl=trl.__version__)


if __name__ == "__main__":
    main()

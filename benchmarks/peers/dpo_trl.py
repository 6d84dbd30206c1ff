"""Pairs a second of TRL's `DPOTrainer` on the DPO workload, from JPEG files.

It has TRL's defaults but for `max_length=None`, as its manual advises for images: padded microbatches of 8 pairs, SDPA,
autocast and gradient checkpointing. TRL cannot score a reference ahead where there are images, so a second model scores
each microbatch. In its favour, that model is in bf16, and it has the data workers and the SDPA of `vlm_trl.py`.
"""

import argparse
import copy
import tempfile
from pathlib import Path

import torch
import trl
from dpo_workload import BETA, PAIRS_PER_STEP, pair_step
from on_disk import write_pairs, write_vlm
from transformers import AutoProcessor
from vlm_trl import dataset_of, random_model, shared_settings, step_times
from vlm_workload import vlm_config

import measure
import workloads


def trainer_of(folder: Path, steps: int) -> trl.DPOTrainer:
    config = vlm_config()
    words = write_vlm(folder / "llm", config)
    rows = write_pairs(folder, [pair for step in range(steps) for pair in pair_step(step)], words)
    model = random_model(config)
    reference = copy.deepcopy(model).bfloat16()
    settings = trl.DPOConfig(beta=BETA, **shared_settings(folder, steps, PAIRS_PER_STEP))
    processor = AutoProcessor.from_pretrained(folder / "llm")
    return trl.DPOTrainer(model, reference, settings, train_dataset=dataset_of(rows), processing_class=processor)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--timed-steps", type=int, default=workloads.TIMED_STEPS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_of(Path(folder), workloads.WARMUP_STEPS + args.timed_steps)
        timed = step_times(trainer)[workloads.WARMUP_STEPS :]

    first = trainer.state.log_history[0]
    assert first["num_tokens"] == sum(pair.tokens for pair in pair_step(0)), "TRL's first step is not the workload's"
    measure.report(
        peer="trl",
        workload="dpo",
        pairs_per_s=round(PAIRS_PER_STEP * len(timed) / sum(timed), 2),
        steps_s=[round(took, 2) for took in timed],
        peak_gib=round(torch.cuda.max_memory_allocated() / 2**30, 1),
        first_loss=round(first["loss"], 4),
        trl=trl.__version__,
    )


if __name__ == "__main__":
    main()

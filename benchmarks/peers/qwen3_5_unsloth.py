"""Training throughput of Unsloth on the VLM workload: Qwen3.5-9B with LoRA, a frozen tower and its own recomputation.

In its favour, its microbatches are ready in host memory, and hold samples of like lengths, so little is padding.
SDPA does not use cuDNN, which plans anew for each size of image.
"""

from unsloth import FastVisionModel  # isort: skip

import argparse
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
from on_disk import write_vlm
from qwen3_5_workload import LORA_ALPHA, LORA_RANK, config_9b
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText, PreTrainedConfig
from vlm import grids_of, token_ids
from vlm_workload import MERGE, PATCH_VALUES, VlmSample, vlm_step

import measure
import workloads
from dense import IGNORED, group_by_length
from measure import Batch

MICRO_TOKENS = 8192


def build(config: PreTrainedConfig, folder: Path) -> nn.Module:
    """Unsloth loads from files only."""
    write_vlm(folder, config)
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    model, _ = FastVisionModel.from_pretrained(
        str(folder), max_seq_length=MICRO_TOKENS, load_in_4bit=False, use_gradient_checkpointing="unsloth"
    )
    model = FastVisionModel.get_peft_model(model, finetune_vision_layers=False, r=LORA_RANK, lora_alpha=LORA_ALPHA)
    FastVisionModel.for_training(model)
    return model


def collate(samples: list[VlmSample], step_targets: int, config: PreTrainedConfig, pixels: Tensor) -> Batch:
    ids = [token_ids(sample, config) for sample in samples]
    labels = [sample_ids.clone() for sample_ids in ids]
    for sample, sample_labels in zip(samples, labels, strict=True):
        sample_labels[: -sample.supervised] = IGNORED
    input_ids = pad_sequence(ids, batch_first=True)
    batch = {
        "input_ids": input_ids,
        "attention_mask": pad_sequence([torch.ones_like(sample_ids) for sample_ids in ids], batch_first=True),
        "mm_token_type_ids": (input_ids == config.image_token_id).int(),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        "num_items_in_batch": torch.tensor(step_targets),
    }
    grids = grids_of(samples)
    if len(grids):
        batch |= {"image_grid_thw": grids, "pixel_values": pixels[: grids.prod(1).sum()]}
    return {name: tensor.pin_memory() for name, tensor in batch.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--micro-tokens", type=int, default=MICRO_TOKENS, help="of a microbatch, with its padding")
    parser.add_argument("--wait", type=Path, help=measure.await_turn.__doc__)
    args = parser.parse_args()
    measure.await_turn(args.wait)
    torch.backends.cuda.enable_cudnn_sdp(False)
    config = config_9b()
    pixels = torch.randn(args.micro_tokens * MERGE**2, PATCH_VALUES, dtype=torch.bfloat16).pin_memory()
    steps, tokens = [], []
    for samples in map(vlm_step, range(workloads.WARMUP_STEPS + workloads.TIMED_STEPS)):
        step_targets = sum(sample.supervised for sample in samples)
        groups = group_by_length(samples, args.micro_tokens)
        steps.append([collate(group, step_targets, config, pixels) for group in groups])
        tokens.append(sum(sample.tokens for sample in samples))

    with tempfile.TemporaryDirectory() as folder:
        model = build(config, Path(folder))
        result = measure.train(model, lambda model, batch: model(**batch).loss, steps, tokens, flops=None)
    measure.report(peer="unsloth", micro_tokens=args.micro_tokens, **result, unsloth=version("unsloth"))


if __name__ == "__main__":
    main()

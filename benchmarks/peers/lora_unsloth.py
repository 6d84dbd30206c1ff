"""Training throughput of Unsloth on the workloads of `lora_workload.py`. `../one_card.py` runs it beside Motley.

In its favour, its microbatches are ready in host memory, and on chats it tries several ways of batching them.
"""

from unsloth import FastLanguageModel  # isort: skip

import argparse
import gc
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch
from lora_workload import DOCUMENT, LORA_ALPHA, LORA_RANK, QWEN25_7B, STEPS, chat_step, config_7b, document_step
from on_disk import word_tokenizer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

import measure
from dense import IGNORED, group_by_length
from measure import Batch
from workloads import Sample

CASES = ("plain", "recomputed", "nf4", "ragged")
LONGEST_MICROBATCH = 8192  # tokens


def write_model(folder: Path) -> None:
    """Unsloth loads from files only. The tokenizer comes last, and so shows that the folder is whole."""
    if (folder / "tokenizer.json").exists():
        return
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config_7b(), dtype=torch.bfloat16).save_pretrained(folder)
    gc.collect()
    torch.cuda.empty_cache()
    tokenizer, words = word_tokenizer(QWEN25_7B["vocab_size"])
    tokenizer.pad_token = tokenizer.tokenize(words[-1])[0]  # Unsloth would add one that differs from the end mark
    tokenizer.save_pretrained(folder)


def build(folder: Path, case: str) -> nn.Module:
    recomputation = "unsloth" if case in ("recomputed", "nf4") else False
    model, _ = FastLanguageModel.from_pretrained(
        str(folder),
        max_seq_length=LONGEST_MICROBATCH if case == "ragged" else DOCUMENT,
        dtype=torch.bfloat16,
        load_in_4bit=case == "nf4",
        use_gradient_checkpointing=recomputation,
    )
    model = FastLanguageModel.get_peft_model(
        model, r=LORA_RANK, lora_alpha=LORA_ALPHA, use_gradient_checkpointing=recomputation
    )
    FastLanguageModel.for_training(model, use_gradient_checkpointing=bool(recomputation))
    return model


def token_ids(sample: Sample) -> Tensor:
    return torch.randint(150000, (sample.tokens,), generator=torch.Generator().manual_seed(sample.seed))


def labels_of(sample: Sample) -> Tensor:
    labels = token_ids(sample)
    labels[: -sample.supervised] = IGNORED
    return labels


def documents(samples: list[Sample], _micro_tokens: int) -> list[Batch]:
    return [{"input_ids": ids[None], "labels": ids[None]} for ids in map(token_ids, samples)]


def padded(samples: list[Sample], micro_tokens: int) -> list[Batch]:
    """Samples of like lengths, padded on the right. No real token sees that padding, so there is no mask."""
    return [
        {
            "input_ids": pad_sequence([token_ids(sample) for sample in group], batch_first=True),
            "labels": pad_sequence([labels_of(sample) for sample in group], batch_first=True, padding_value=IGNORED),
        }
        for group in group_by_length(samples, micro_tokens)
    ]


def packed(samples: list[Sample], micro_tokens: int) -> list[Batch]:
    """Without padding, as its trainer's `padding_free` has them. They are packed first-fit, the longest first."""
    groups: list[list[Sample]] = []
    for sample in sorted(samples, key=lambda sample: -sample.tokens):
        with_room = [group for group in groups if sum(other.tokens for other in group) + sample.tokens <= micro_tokens]
        if with_room:
            with_room[0].append(sample)
        else:
            groups.append([sample])
    return [
        {
            "input_ids": torch.cat([token_ids(sample) for sample in group])[None],
            "labels": torch.cat([labels_of(sample) for sample in group])[None],
            "position_ids": torch.cat([torch.arange(sample.tokens) for sample in group])[None],
            "packed_seq_lengths": torch.tensor([sample.tokens for sample in group], dtype=torch.int32),
        }
        for group in groups
    ]


def run(model: nn.Module, case: str, batching: Callable[[list[Sample], int], list[Batch]], micro_tokens: int) -> None:
    steps, tokens = [], []
    for samples in map(chat_step if case == "ragged" else document_step, range(STEPS)):
        batches = batching(samples, micro_tokens)
        targets = sum((batch["labels"][:, 1:] != IGNORED).sum() for batch in batches)
        batches = [batch | {"num_items_in_batch": targets} for batch in batches]
        steps.append([{name: tensor.pin_memory() for name, tensor in batch.items()} for batch in batches])
        tokens.append(sum(sample.tokens for sample in samples))
    gc.collect()
    result = measure.train(model, lambda model, batch: model(**batch).loss, steps, tokens, flops=None)
    settings = {"batching": batching.__name__, "micro_tokens": micro_tokens}
    measure.report(peer="unsloth", case=case, **settings, **result, unsloth=version("unsloth"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("folder", type=Path, help="of the model's files, which are written if they are not there")
    parser.add_argument("--wait", type=Path, help=measure.await_turn.__doc__)
    args = parser.parse_args()
    measure.await_turn(args.wait)
    write_model(args.folder)
    model = build(args.folder, args.case)
    if args.case != "ragged":
        run(model, args.case, documents, DOCUMENT)
        return
    for batching, micro_tokens in ((padded, 4096), (padded, LONGEST_MICROBATCH), (packed, 4096)):
        run(model, args.case, batching, micro_tokens)


if __name__ == "__main__":
    main()

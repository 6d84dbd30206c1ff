"""What to change when a GPU runs out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from motley.engine.job import Job
from motley.errors import OutOfMemory, first_line
from motley.recipe.schema import LLM, key_of


@contextmanager
def memory_advice(job: Job) -> Iterator[None]:
    """Turns torch's out-of-memory error into one that names the settings that would help this job."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        sentences = first_line(error).split(". ")
        figures = ". ".join(sentences[1:3])  # what was asked for, and what the GPU has
        settings = "".join(f"\n  {line}" for line in _helpful_settings(job))
        raise OutOfMemory(f"a GPU ran out of memory. {figures}. These settings take less:{settings}") from None


def _helpful_settings(job: Job) -> Iterator[str]:
    """The settings that would save memory here. Those that leave the result alone come first."""
    recipe = job.recipe
    longest = int(job.train.tokens.max()) if job.train else 0
    pack_tokens = recipe.train.micro_tokens
    if pack_tokens > longest:
        yield f"train.micro_tokens={max(pack_tokens // 2, longest)} (now {pack_tokens}): smaller packs"
    for name, module in recipe.modules().items():
        key = key_of(name)
        grid = job.topology.grids()[name]
        keeps_activations = name == LLM or module.train != "frozen"  # a frozen LLM still passes gradients back
        if module.recompute != "blocks" and keeps_activations:
            yield f"{key}.recompute=blocks: keeps only each layer's input"
        if name == LLM and module.recompute != "none" and not recipe.llm.offload:
            yield f"{key}.offload=true: keeps its layers' inputs in host memory"
        if grid.replicate > 1:
            yield f"{key}.layout.replicate=1: shards its weights and optimizer state"
        if grid.shards > 1 and not grid.reshard:
            yield f"{key}.layout.reshard=true: gathers one layer at a time"
        if grid.shards > 1 and module.layout.shard_gradients is False:
            yield f"{key}.layout.shard_gradients=true: holds one layer's whole gradients at a time"
        if name != LLM and recipe.encoders[name].prefetch:
            yield f"{key}.prefetch=0: encodes nothing ahead"
    wave = job.scheduler(training=True).wave_size if recipe.encoders else 1
    if wave > 1:
        yield f"train.wave=1 (now {wave}): encodes less at once"
    yield "more GPUs (--nproc), with llm.layout.tp, pp or ep for the weights, or cp for long samples"
    yield from costly_settings(job)


def costly_settings(job: Job) -> Iterator[str]:
    """Those that change the result, so that Motley never chooses them."""
    recipe = job.recipe
    longest = int(job.train.tokens.max()) if job.train else 0
    if recipe.llm.train == "full":
        yield "llm.train=lora: no optimizer state for the LLM's weights (changes the result)"
    elif recipe.llm.quantize == "none" and recipe.train.precision != "fp8":
        yield "llm.quantize=nf4: holds the LLM's frozen weights in 4 bits (changes the result)"
    if recipe.train.precision == "fp32":
        yield "train.precision=bf16 (changes the rounding)"
    place = f" ({job.train.place(int(job.train.tokens.argmax()))})" if job.train else ""
    yield f"data.max_length below {longest}, the longest sample's{place} (changes the result)"

"""What to change when a GPU runs out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from motley.engine.job import Job
from motley.errors import OutOfMemory, first_line
from motley.recipe.schema import key_of


@contextmanager
def memory_advice(job: Job) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        figures = ". ".join(first_line(error).split(". ")[1:3])
        settings = "".join(f"\n  {line}" for line in _helpful(job))
        raise OutOfMemory(f"a GPU ran out of memory. {figures}. These settings take less:{settings}") from None


def _helpful(job: Job) -> Iterator[str]:
    """Only those that would change something, and first those that leave the result alone."""
    recipe, longest = job.recipe, int(job.train.tokens.max()) if job.train else 0
    if (tokens := recipe.train.micro_tokens) > longest:
        yield f"train.micro_tokens={max(tokens // 2, longest)} (now {tokens}): smaller packs"
    for name, module in recipe.modules().items():
        key, grid = key_of(name), job.topology.grids()[name]
        if module.recompute == "none" and (key == name or module.train != "frozen"):
            yield f"{key}.recompute=blocks: keeps only each layer's input"
        if grid.replicate > 1:
            yield f"{key}.layout.replicate=1: shards its weights and optimizer state"
        if grid.shards > 1 and not grid.reshard:
            yield f"{key}.layout.reshard=true: gathers one layer at a time"
        if getattr(module, "prefetch", 0):
            yield f"{key}.prefetch=0: encodes nothing ahead"
    if recipe.encoders and (wave := job.planner(True).wave_size) > 1:
        yield f"train.wave=1 (now {wave}): encodes less at once"
    yield "more GPUs (--nproc), with llm.layout.tp, pp or ep for the weights, or cp for long samples"
    if recipe.llm.train == "full":
        yield "llm.train=lora: no optimizer state for the LLM's weights (changes the result)"
    if recipe.train.precision == "fp32":
        yield "train.precision=bf16 (changes the rounding)"
    place = f" ({job.train.place(int(job.train.tokens.argmax()))})" if job.train else ""
    yield f"data.max_length below {longest}, the longest sample's{place} (changes the result)"

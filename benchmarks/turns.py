"""Several measurements on one card. All compile side by side on shallow models; then each has the card alone."""

import gc
import multiprocessing
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from files import VlmWorkload, Workload

from motley import recipe as recipes
from motley.engine.job import Job
from motley.engine.logging.reporter import Silent
from motley.engine.prepare import prepare
from motley.models.source import edited


class Turn:
    def __init__(self, room: Any, compiled: Any, card: Any) -> None:
        self.room, self.compiled, self.card = room, compiled, card

    @contextmanager
    def after(self, warm_up: Callable[[], object]) -> Iterator[None]:
        try:
            with self.room, freeing():
                warm_up()
        finally:
            self.compiled.wait()
        self.card.wait()
        with freeing():
            torch.cuda.reset_peak_memory_stats()
            yield


@contextmanager
def freeing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # or they would keep the model on the card during the next turn
        raise
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def in_turns(
    work: Callable[..., None],
    cases: Sequence[tuple[object, ...]],
    sources: Sequence[str | None] = (),
    at_once: int = 16,
) -> None:
    """A process for each case, which is given its `Turn` last. It has the card once those before it have ended.

    A case with an entry in `sources` imports Motley from that folder. The card has room for `at_once` to compile.
    """
    context = multiprocessing.get_context("spawn")
    compiled = context.Barrier(len(cases))
    room = context.Semaphore(at_once)
    turns = [Turn(room, compiled, context.Event()) for _ in cases]
    processes = [context.Process(target=work, args=(*case, turn)) for case, turn in zip(cases, turns, strict=True)]
    for process, source in zip_longest(processes, sources):
        with patch.object(sys, "path", [source, *sys.path] if source else sys.path):
            process.start()
    for process, turn in zip(processes, turns, strict=True):
        turn.card.set()
        process.join()
    raise SystemExit(any(process.exitcode for process in processes))


def job_of(
    workload: Workload | VlmWorkload, folder: Path, steps: int, overrides: Sequence[str] = (), ranks: int = 1
) -> Job:
    folder.mkdir()
    return prepare(recipes.load(workload.write(folder, steps), overrides), ranks, Silent())[0]


def whole_and_shallow(
    workload: Workload | VlmWorkload, folder: Path, steps: int, overrides: Sequence[str]
) -> tuple[Job, Job]:
    """The job to measure, and the one to compile on."""
    whole = job_of(workload, folder / "whole", steps, overrides)
    return whole, job_of(shallow(workload), folder / "shallow", 2, overrides)


def shallow(workload: Workload | VlmWorkload) -> Workload | VlmWorkload:
    """A layer of each kind, the last one, and a small vocabulary: it compiles to the same programs, and many fit."""
    if isinstance(workload, VlmWorkload):
        # Qwen3-VL's first three take features. Every fourth of Qwen3.5's has attention, and so has its last.
        depth = 4 if workload.model_type == "qwen3_vl" else 8
        text = workload.text | {"num_hidden_layers": depth, "vocab_size": 1024}
        tower = workload.tower | {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]}
        return replace(workload, text=text, tower=tower, step=lambda step: workload.step(0)[:12])
    whole = getattr(workload.llm, "hybrid_override_pattern", "")
    pattern = "".join(dict.fromkeys(whole)) + whole[-1:] * whole.endswith("-")
    layers = {"hybrid_override_pattern": pattern} if pattern else {"num_hidden_layers": 2}
    encoder = workload.encoder and edited(workload.encoder, {"num_hidden_layers": 1}, "encoder")
    llm = edited(workload.llm, layers | {"vocab_size": 1024}, "llm")
    return replace(workload, llm=llm, encoder=encoder, step=lambda step: workload.step(0)[:12])

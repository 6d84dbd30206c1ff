"""Motley as rank 0 of 8 on one card, with free links and with timed ones. Every figure is emulated: see `links.py`."""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from files import WORKLOADS, VlmWorkload, Workload, qwen3_5, texts, vlm_workload, with_quick_weights, workloads
from links import FREE, Emulator, Link, first_of
from speed import slowest_kernels
from study import MODELS
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig
from turns import Turn, in_turns, job_of, shallow

from motley.engine.auto_layout import Planning
from motley.engine.input.feed import Feed
from motley.engine.job import Job
from motley.engine.logging.reporter import Silent
from motley.engine.trainer import Trainer
from motley.hardware.machine import local_hardware
from motley.kernels import moe
from motley.models.blocks import router
from motley.parallel.decoder import VocabParallelHooks
from motley.tasks.bench import timed_steps

RANKS = 8
DOCUMENT = 4096  # tokens
LONGEST_PACK = 32768
MOST_EXPERTS = 256
WIDEST = 4096
KEEP = "llm.layout.reshard=false"
EP = f"llm.layout.ep={RANKS}"

QWEN3 = {"head_dim": 128, "num_attention_heads": 32, "vocab_size": 151936}
QWEN3_8B = AutoConfig.for_model(
    "qwen3", hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, num_key_value_heads=8, **QWEN3
)
QWEN3_30B = AutoConfig.for_model(
    "qwen3_moe",
    hidden_size=2048,
    num_hidden_layers=48,
    num_key_value_heads=4,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
    norm_topk_prob=True,
    **QWEN3,
)
NANO = MODELS["hybrid"]


@dataclass(frozen=True)
class Case:
    workload: Workload | VlmWorkload
    ranks: int = RANKS
    before: tuple[str, ...] = ()  # the settings for the code under `--before`, in place of the workload's

    @property
    def has_experts(self) -> bool:
        return hasattr(self.workload.llm.get_text_config(), "num_experts_per_tok")


def text(llm: PreTrainedConfig, documents: int, micro_tokens: int, *settings: str, ranks: int = RANKS) -> Workload:
    """Each rank has so many documents in a step."""
    steps = texts(lambda _: [DOCUMENT] * documents * ranks)
    return Workload(llm, steps, micro_tokens, all_supervised=True, overrides=list(settings), steps=1)


def dense_for_all(step: int) -> list[workloads.Sample]:
    """64 of the dense workload's samples for each rank."""
    return [sample for rank in range(RANKS) for sample in workloads.dense_step(RANKS * step + rank)[:64]]


def qwen3_5_for_16() -> VlmWorkload:
    """Qwen3.5-35B-A3B, with 32 of the VLM workload's samples for each rank."""
    samples = [sample for step in range(8) for sample in vlm_workload.vlm_step(step)]
    settings = [EP, "llm.recompute=blocks", "encoders.image.recompute=selective"]
    return VlmWorkload(lambda _: samples, 24576, qwen3_5.TEXT_35B, qwen3_5.LARGE_TOWER, "qwen3_5_moe", settings, 1)


def cases(documents: int | None = None) -> dict[str, Case]:
    """With `documents`, all cases of text have so many for each rank and step."""
    recomputed = (EP, "llm.recompute=blocks", "train.micro_tokens=16384")
    return {
        "dense-alone": Case(WORKLOADS["dense"], ranks=1),
        "dense": Case(
            replace(WORKLOADS["dense"], step=dense_for_all, micro_tokens=24576, overrides=[KEEP], steps=2),
            before=(KEEP,),
        ),
        "8b-fp8": Case(text(QWEN3_8B, documents or 16, 8192, "train.precision=fp8")),
        "8b-tp2": Case(text(QWEN3_8B, documents or 8, 12288, KEEP, "llm.layout.tp=2")),
        "30b-ep16": Case(
            text(QWEN3_30B, documents or 4, 8192, "llm.layout.ep=16", "llm.recompute=selective", ranks=16), 16
        ),
        "qwen3.5-35b": Case(qwen3_5_for_16(), ranks=16),
        "8b": Case(text(QWEN3_8B, documents or 16, 8192), before=("train.micro_tokens=8192",)),
        "nano": Case(text(NANO, documents or 16, 16384, EP, "llm.recompute=blocks"), before=recomputed),
        "30b": Case(text(QWEN3_30B, documents or 8, 16384, EP, "llm.recompute=blocks"), before=recomputed),
    }


class Routing:
    """Balanced, each token takes experts drawn evenly at random. Else the routers choose, at their random weights."""

    def __init__(self) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.is_balanced = torch.ones((), dtype=torch.bool, device=device)
        self.even_scores = torch.rand(LONGEST_PACK, MOST_EXPERTS, device=device)
        self.noise = 0.02 * torch.randn(MOST_EXPERTS, WIDEST, device=device)

    def top_k_experts(self, scores: Tensor, top_k: int) -> Tensor:
        even_scores = self.even_scores[: scores.shape[0], : scores.shape[1]]
        return moe.top_k_experts(torch.where(self.is_balanced, even_scores, scores), top_k)

    def fp32_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """An emulated all-gather repeats the rank's own rows of the router's weight. Other values take their place."""
        values = self.noise[: weight.shape[0], : weight.shape[1]].to(weight.dtype)
        return moe.fp32_linear(x, weight - weight.detach() + values)


def folded_into_own_vocabulary(hooks: VocabParallelHooks, ids: Tensor) -> Tensor:
    """No other tensor rank adds its embeddings, and the gradient of a row of zeros would overflow in the norms."""
    return ids % len(hooks.local_tokens)


@dataclass
class Played:
    """The played rank at work."""

    trainer: Trainer
    feed: Feed
    emulator: Emulator
    routing: Routing

    def rate(self, link: Link, steps: int, balanced: bool = True) -> dict[str, Any]:
        """Tokens a second for each GPU."""
        self.emulator.link = link
        self.emulator.takes_busiest = not balanced
        self.routing.is_balanced.fill_(balanced)
        metrics = timed_steps(self.trainer, self.feed, steps)
        assert all(step["updated"] for step in metrics), "a loss or a gradient is not finite"
        rates = [round(step["tokens_per_s"] / self.trainer.world.everyone.size) for step in metrics]
        return {"tokens_per_s": round(median(rates)), "steps": rates, "peak_gib": round(metrics[-1]["peak_gib"], 1)}


@contextmanager
def playing(job: Job, routing: Routing) -> Iterator[Played]:
    with (
        patch.object(router, "top_k_experts", routing.top_k_experts),
        patch.object(router, "fp32_linear", routing.fp32_linear),
        with_quick_weights,
        patch.object(VocabParallelHooks, "local_targets", folded_into_own_vocabulary),
        first_of(job.topology.world, job.recipe.train) as (world, emulator),
    ):
        trainer = Trainer(job, world, Silent())
        with trainer.feed() as feed:
            yield Played(trainer, feed, emulator, routing)


def jobs_of(case: Case, folder: Path, overrides: Sequence[str]) -> tuple[Job, Job]:
    """The case, and a shallow one that compiles to the same programs. Their data repeats for as long as is needed."""
    settings = ["train.steps=1000", "data.workers=2", *overrides]
    small = replace(shallow(case.workload), step=lambda _: case.workload.step(0)[: 4 * case.ranks])
    whole = job_of(case.workload, folder / "whole", case.workload.steps, settings, case.ranks)
    return whole, job_of(small, folder / "shallow", 1, settings, case.ranks)


def warm_up(job: Job, routing: Routing) -> None:
    with playing(job, routing) as played:
        played.rate(FREE, steps=1)


def predicted(job: Job) -> dict[str, float]:
    prediction = Planning(job.assembly, job.train, local_hardware(job.recipe.train, "cuda")).predictor.predict(
        job.setup()
    )
    return {
        "tokens_per_s": round(prediction.tokens_per_s / job.topology.world),
        "peak_gib": round(prediction.peak_gib, 1),
    }


def measure(name: str, is_before: bool, args: argparse.Namespace, turn: Turn) -> None:
    case = cases(args.documents)[name]
    if is_before:
        case = replace(case, workload=replace(case.workload, overrides=list(case.before)))
    link = Link(multiprocessors=args.multiprocessors)
    line: dict[str, Any] = {"case": name, "code": "before" if is_before else "motley", "emulated": case.ranks > 1}
    with tempfile.TemporaryDirectory() as folder:
        job, small = jobs_of(case, Path(folder), [] if is_before else args.set)
        routing = Routing()
        try:
            with turn.after(lambda: warm_up(small, routing)), playing(job, routing) as played:
                played.rate(link, steps=1)
                line["timed"] = played.rate(link, args.steps)
                if case.ranks > 1:
                    line["free"] = played.rate(FREE, args.steps)
                if args.profile and not is_before:
                    line["kernels_ms"] = slowest_kernels(lambda: played.rate(link, steps=1))
                if case.has_experts and case.before and not is_before:
                    line["real_routing"] = played.rate(link, args.steps, balanced=False)
        finally:
            print(json.dumps(line | {"predicted": predicted(job)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases()), help=f"of {', '.join(cases())}")
    parser.add_argument("--documents", type=int, help="for each rank and step, in place of a case's own number")
    parser.add_argument("--steps", type=int, default=3, help="for each figure, after one of warm-up")
    parser.add_argument("--multiprocessors", type=int, default=Link.multiprocessors, help="that a collective holds")
    parser.add_argument("--set", nargs="+", default=[], help="overrides of the recipes")
    parser.add_argument("--before", help="the `src` folder of another commit, which is measured too")
    parser.add_argument("--profile", action="store_true", help="list the kernels that Motley spends most time in")
    args = parser.parse_args()
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    turns = []
    for name in args.cases:  # the largest come last, when the fewest others still hold memory on the card
        if args.before and cases()[name].before:
            turns.append((name, True, args))
        turns.append((name, False, args))
    in_turns(measure, turns, sources=[args.before if is_before else None for _, is_before, _ in turns], at_once=5)


if __name__ == "__main__":
    main()

"""Fitting a job into its GPUs' memory, with those of `recipe/memory.py`'s settings that its recipe leaves unset.

The planner chooses before any weight is loaded. A job of one rank then tries its largest packs, and goes on to leaner
settings until they fit. Several ranks cannot: when one runs out of memory, the others are left within a collective.
"""

import gc
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from motley.engine.job import Job
from motley.engine.logging.reporter import Reporter
from motley.engine.rank import Rank
from motley.engine.runtime.out_of_memory import costly_settings, memory_advice
from motley.engine.runtime.world import device_type
from motley.hardware.machine import local_hardware
from motley.recipe import Recipe
from motley.recipe.files import inline
from motley.recipe.memory import leaner_recipes, memory_settings

GIB = 2**30
TRIAL_PACKS = 3  # by the third, a step's gradients are sums in fp32
TRIAL_RESERVE = 2**29  # bytes that stay free in a trial on a GPU, for packs with more media or answers than its own


def fitted_by_plan(job: Job, reporter: Reporter) -> Job:
    """The job with the fastest settings that are predicted to fit, or else with the leanest.

    The CPU's memory counts as unlimited, unless `train.hardware` describes it.
    """
    settings = job.recipe.train
    device = device_type(settings, 1)
    leaner = _leaner_jobs(job)
    if not leaner or job.assembly.inline_encoder or (device == "cpu" and not settings.hardware):
        return job
    from motley.engine.auto_layout import predictor_for  # only a job with a limit needs the planner

    assert job.train is not None
    hardware = local_hardware(settings, device)
    predictor = predictor_for(job.assembly, job.train, hardware)
    for chosen in (job, *leaner):
        prediction = predictor.predict(chosen.setup())
        if prediction.fits(hardware):
            break
    figures = f"{prediction.peak_gib:.3g} GiB of the {hardware.usable_bytes / GIB:.3g} that can be used"
    if chosen is not job:
        reporter.note(f"To fit {hardware.name}, this run has {_changes(job.recipe, chosen.recipe)}, for {figures}")
    if not prediction.fits(hardware):
        advice = "".join(f"\n  {line}" for line in costly_settings(chosen))
        reporter.warn(f"this run may run out of memory: it is predicted to take {figures}. These take less:{advice}")
    return chosen


def fit_by_trial(rank: Rank, reporter: Reporter) -> None:
    """Leaves `rank.job` with the first settings whose largest packs fit.

    The optimizer must have its state by now. Nothing is learnt from these passes.
    """
    planned = rank.job.recipe
    leaner_jobs = _leaner_jobs(rank.job)
    if rank.world.everyone.size > 1 or not leaner_jobs:
        return
    for leaner in leaner_jobs:
        with suppress(torch.OutOfMemoryError):
            _try_largest_packs(rank, TRIAL_RESERVE if rank.world.device.type == "cuda" else 0)
            return
        changes = _changes(planned, leaner.recipe)
        reporter.note(f"The largest pack ran out of memory in a trial, so this run goes on with {changes}")
        rank.restart(leaner)
        gc.collect()  # the failed pass's tensors
        torch.cuda.empty_cache()
    with memory_advice(rank.job):
        _try_largest_packs(rank, reserve=0)


def _leaner_jobs(job: Job) -> list[Job]:
    assert job.train is not None
    recipes = leaner_recipes(job.recipe, longest=int(job.train.tokens.max()))
    return [replace(job, assembly=replace(job.assembly, recipe=recipe)) for recipe in recipes]


def _changes(before: Recipe, after: Recipe) -> str:
    """As overrides."""
    earlier = memory_settings(before)
    return " ".join(f"{key}={inline(value)}" for key, value in memory_settings(after).items() if value != earlier[key])


def _try_largest_packs(rank: Rank, reserve: int) -> None:
    assert rank.job.train is not None
    device = rank.world.device
    inputs = rank.collator(rank.job.train, training=True)(_largest_packs(rank.job))
    try:
        reserved = torch.empty(reserve, dtype=torch.uint8, device=device)
        rank.executor.run(inputs)
        del reserved
    finally:
        torch.get_device_module(device).synchronize()  # an offloaded input may still be on its way back
        for part in rank.parts.values():
            part.forget_step()
        rank.world.stopwatch.forget_waits()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)  # which the reserve and failed trials have raised


def _largest_packs(job: Job) -> np.ndarray:
    """Samples for as many of the fullest packs as a step can have, up to `TRIAL_PACKS`."""
    assert job.train is not None
    tokens = job.train.tokens
    settings = job.recipe.train
    if settings.batch_tokens:
        pack = list(_longest_that_fit(tokens, min(settings.micro_tokens, settings.batch_tokens)))
        packs = -(-settings.batch_tokens // settings.micro_tokens)
    else:
        batch_size = len(next(job.order().batches()))
        pack = list(_longest_that_fit(tokens, settings.micro_tokens))[:batch_size]
        packs = -(-batch_size // len(pack))
    return np.array(pack * min(packs, TRIAL_PACKS))


def _longest_that_fit(tokens: np.ndarray, room: int) -> Iterator[int]:
    """The longest sample, and then again and again the longest for which a pack still has room."""
    sample = int(tokens.argmax())
    while True:
        yield sample
        room -= int(tokens[sample])
        if tokens[sample] > room:
            fitting = np.where(tokens <= max(room, 0), tokens, 0)
            if not fitting.any():
                return
            sample = int(fitting.argmax())

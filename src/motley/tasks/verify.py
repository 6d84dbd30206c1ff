"""Check Motley's promise for one recipe: its layout gives the result of one process."""

import tempfile
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from motley import plugins
from motley import recipe as recipes
from motley.engine.logging.rank_table import show_ranks
from motley.engine.logging.reporter import Reporter
from motley.engine.prepare import prepare
from motley.engine.runtime import launch
from motley.engine.runtime.world import LaunchInfo, device_type
from motley.errors import MotleyError, counted
from motley.recipe import Recipe, RecipeLike
from motley.verification import replay
from motley.verification.comparison import Comparison, Difference, Kind
from motley.verification.shrink import shrunk

EXACT = 1e-5
LIMITS = {
    "fp32": dict.fromkeys(Kind, EXACT),
    # The norm and the update are worked out in fp32, and from the same gradients on both sides.
    "bf16": {Kind.LOSS: 5e-3, Kind.GRADIENT: 2e-2, Kind.NORM: EXACT, Kind.UPDATE: EXACT},
}
ROUNDING_MARGIN = {"fp32": 5.0, "bf16": 2.0}  # times what a change in the weights' last bit does to the same tensor
NEVER_ROUNDING = {"fp32": 1e-2, "bf16": 0.25}  # a larger difference is never put down to rounding


def verify(
    recipe: RecipeLike,
    overrides: Iterable[str] = (),
    *,
    nproc: int,
    steps: int = 3,
    shrink: bool = False,
    precision: Literal["fp32", "bf16"] = "fp32",
    tolerance: float | None = None,
    reporter: Reporter | None = None,
) -> Comparison:
    """Runs the first `steps` steps on `nproc` ranks and in this process. The recipe's `output` is not touched.

    A deep model magnifies rounding. So unless a `tolerance` is given, a gradient that is a little over its limit is
    judged against how far that tensor moves in that step when the weights are changed in their last bit.
    """
    if LaunchInfo.from_torchrun():
        raise MotleyError("verify starts its own ranks: run it with --nproc, not under torchrun")
    if min(nproc, steps) < 1:
        raise MotleyError(f"--nproc and --steps must be at least 1, not {nproc} and {steps}")
    reporter = reporter or Reporter()
    if nproc > 1:
        launch.warm_up()
    loaded = recipes.load(recipe, [*overrides, f"train.steps={steps}", f"train.precision={precision}"])
    plugins.load(loaded.plugins)
    loaded = _for_comparing(loaded, nproc, reporter)
    if shrink:
        loaded = shrunk(loaded, reporter)
    job, _ = prepare(loaded, nproc, reporter)
    show_ranks(job, reporter)

    reporter.note(f"Running {counted(steps, 'step')} in {precision} on {counted(nproc, 'rank')}, then in one process")
    limits = LIMITS[precision] if tolerance is None else dict.fromkeys(Kind, tolerance)
    with tempfile.TemporaryDirectory(prefix="motley-verify-") as scratch:
        recorded = launch.launch(partial(replay.record, job, Path(scratch)), job.topology.world, loaded.plugins)
        comparison = replay.compare(job, Path(scratch), recorded).with_limits(limits)
        if tolerance is not None or not _may_be_rounding(comparison, precision):
            return comparison
        reporter.note("Some gradients are over their limit. Measuring how far rounding alone moves each")
        comparison = replay.compare(job, Path(scratch), recorded, measure_rounding=True).with_limits(limits)
    differences = tuple(_allowing_rounding(difference, precision) for difference in comparison.differences)
    return replace(comparison, differences=differences)


def _may_be_rounding(comparison: Comparison, precision: str) -> bool:
    """Whether a gradient is over its limit by so little that rounding could be the cause."""
    failed = (difference for difference in comparison.differences if not difference.ok)
    return any(
        difference.kind == Kind.GRADIENT and difference.size <= NEVER_ROUNDING[precision] for difference in failed
    )


def _allowing_rounding(difference: Difference, precision: str) -> Difference:
    allowed = min(ROUNDING_MARGIN[precision] * (difference.rounding or 0.0), NEVER_ROUNDING[precision])
    return replace(difference, limit=max(difference.limit, allowed))


def _for_comparing(recipe: Recipe, nproc: int, reporter: Reporter) -> Recipe:
    """The recipe without a warm-up, evaluation or cached features, on a device that all ranks can have."""
    train = replace(recipe.train, warmup=0, eval_every=0)
    if train.precision == "fp32":
        train = replace(train, compile=None)
    if train.device == "auto" and 0 < torch.cuda.device_count() < nproc and not train.share_gpus:
        reporter.note(f"There are fewer than {nproc} GPUs, so both runs use the CPU")
        train = replace(train, device="cpu")
    device_type(train, nproc)  # refuses a device that is not there
    # Cached features would stand in for the encoder whose layout is to be checked.
    encoders = {name: replace(encoder, cache=None) for name, encoder in recipe.encoders.items()}
    return replace(recipe, encoders=encoders, data=replace(recipe.data, eval=()), train=train)

"""Check Motley's promise for one recipe: its layout gives the result of one process."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import torch

from motley import recipe as recipes
from motley.engine import launch
from motley.engine.report import Reporter
from motley.engine.world import Seating, device_type
from motley.errors import MotleyError, counted
from motley.recipe import Recipe, RecipeLike
from motley.tasks import replay
from motley.tasks.comparison import Comparison
from motley.tasks.prepare import prepare
from motley.tasks.ranks import show_ranks
from motley.tasks.shrink import shrunk

TOLERANCES = {"fp32": 1e-5, "bf16": 5e-2}
NEVER_ROUNDING = {"fp32": 1e-2, "bf16": 0.25}
ROUNDING_MARGIN = 10
# With a smaller one, Adam moves a weight by a full step for a gradient that is nothing but rounding.
LEAST_EPS = 1e-5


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
    """Run the first `steps` steps on `nproc` ranks and in this process. The recipe's `output` is not touched.

    A deep model magnifies rounding. So unless a `tolerance` is given, a small excess over the default one is judged
    against how far one process moves when its weights are changed in their last bit.
    """
    if Seating.from_torchrun():
        raise MotleyError("verify starts its own ranks: run it with --nproc, not under torchrun")
    if min(nproc, steps) < 1:
        raise MotleyError(f"--nproc and --steps must be at least 1, not {nproc} and {steps}")
    reporter = reporter or Reporter()
    if nproc > 1:
        launch.warm_up()
    loaded = recipes.load(recipe, [*overrides, f"train.steps={steps}", f"train.precision={precision}"])
    loaded = _for_comparing(loaded, nproc, reporter)
    job, _ = prepare(shrunk(loaded, reporter) if shrink else loaded, nproc, reporter)
    show_ranks(job, reporter)

    reporter.note(f"Running {counted(steps, 'step')} in {precision} on {counted(nproc, 'rank')}, then in one process")
    comparison = replay.against_one_process(job, TOLERANCES[precision] if tolerance is None else tolerance)
    if comparison.ok or tolerance is not None or comparison.largest > NEVER_ROUNDING[precision]:
        return comparison
    reporter.note(f"They differ by {comparison.largest:.1e}. Measuring how far rounding alone moves this model")
    rounding = replay.against_one_process(replay.alone(job), comparison.tolerance, shaken=True).largest
    allowed = min(max(comparison.tolerance, ROUNDING_MARGIN * rounding), NEVER_ROUNDING[precision])
    return replace(comparison, rounding=rounding, tolerance=allowed)


def _for_comparing(recipe: Recipe, nproc: int, reporter: Reporter) -> Recipe:
    train = replace(recipe.train, warmup=0, eval_every=0, eps=max(recipe.train.eps, LEAST_EPS))
    if train.precision == "fp32":
        train = replace(train, compile=None)
    if train.device == "auto" and 0 < torch.cuda.device_count() < nproc and not train.share_gpus:
        reporter.note(f"There are fewer than {nproc} GPUs, so both runs use the CPU")
        train = replace(train, device="cpu")
    device_type(train, nproc)
    # Cached features would stand in for the encoder whose layout is to be checked.
    encoders = {name: replace(encoder, cache=None) for name, encoder in recipe.encoders.items()}
    return replace(recipe, encoders=encoders, data=replace(recipe.data, eval=()), train=train)

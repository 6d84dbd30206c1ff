"""Rank a recipe's layouts by their predicted speed."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from motley import plugins
from motley import recipe as recipes
from motley.engine.auto_layout import Planning, describe, placement_of
from motley.engine.logging.reporter import Reporter
from motley.errors import MotleyError, counted
from motley.hardware.calibration import calibrated
from motley.hardware.machine import Hardware, local_hardware, read_hardware
from motley.output_files import check_replaceable, write_file
from motley.paths import local_path
from motley.planner.cost.prediction import Prediction
from motley.recipe import Recipe, RecipeLike
from motley.recipe.files import as_lines, inline
from motley.recipe.ranks import MAX_RANK
from motley.schedule.timeline import trace_text

MOST_GPUS = MAX_RANK // 8
CALIBRATED = "hardware.yaml"
CALIBRATED_HEADER = "# Measured by `motley plan --calibrate`, which replaces a file that begins with this line.\n"
TRACE_TITLE = "Step 1, simulated"


@dataclass(frozen=True)
class Planned:
    """A layout that `motley.plan` has found. All of its figures are predicted."""

    layout: str  # in a few words
    placement: str  # how the encoders' ranks lie against the LLM's
    step_s: float
    tokens_per_s: float
    utilisation: float
    peak_gib: float  # of the fullest rank
    fits: bool
    as_written: bool  # it is the recipe's own layout
    time: dict[str, float]  # shares of the step, as a mean over the ranks
    slowest_replica: float  # the slowest replica's compute time over the mean
    communication: dict[str, dict[str, int]]  # by collective: the calls and bytes of all ranks in a step
    settings: dict[str, Any]  # by dotted key of the recipe

    @property
    def overrides(self) -> list[str]:
        """The settings, for the command line."""
        return [f"{key}={inline(value)}" for key, value in self.settings.items()]

    @property
    def lines(self) -> str:
        """The settings, to paste into the recipe."""
        return as_lines(self.settings)


def plan(
    recipe: RecipeLike,
    overrides: Iterable[str] = (),
    *,
    gpus: int,
    hardware: str | os.PathLike[str] | None = None,
    calibrate: bool = False,
    top: int = 5,
    trace: str | os.PathLike[str] | None = None,
    reporter: Reporter | None = None,
) -> list[Planned]:
    """Returns the `top` layouts that fit, the best of each placement, and the recipe's if it fits; the fastest first.

    `calibrate` measures the local device, and writes `hardware.yaml` into the recipe's `output`. `trace` is a file for
    the fastest layout's timeline.
    """
    if not 1 <= gpus <= MOST_GPUS:
        raise MotleyError(f"--gpus: must be from 1 to {MOST_GPUS:,}, not {gpus}")
    if top < 1:
        raise MotleyError(f"--top: must be at least 1, not {top}")
    if trace is not None:
        check_replaceable("--trace", local_path("--trace", trace), TRACE_TITLE)
    reporter = reporter or Reporter()
    loaded = recipes.load(recipe, overrides)
    plugins.load(loaded.plugins)
    machine = hardware_for(loaded, hardware, calibrate, reporter)
    planning = Planning.of(loaded, machine, reporter)
    reporter.note(f"Planning for {counted(gpus, 'rank')}: {machine.name}, {machine.memory_gib:g} GiB each")
    found, as_written = planning.candidates(gpus, top, reporter)
    if trace is not None:
        best = planning.predictor.predict(found[0].setup, trace=True)
        timeline = trace_text(best.spans or [], best.setup.topology, TRACE_TITLE)
        write_file("--trace", Path(trace), timeline, signature=TRACE_TITLE)
    return [planned(prediction, machine, prediction is as_written) for prediction in found]


def planned(prediction: Prediction, hardware: Hardware, as_written: bool) -> Planned:
    return Planned(
        layout=describe(prediction.setup),
        placement=placement_of(prediction.setup.topology),
        step_s=prediction.step_s,
        tokens_per_s=prediction.tokens_per_s,
        utilisation=prediction.utilisation,
        peak_gib=prediction.peak_gib,
        fits=prediction.fits(hardware),
        as_written=as_written,
        time=dict(sorted(prediction.shares.items(), key=lambda entry: -entry[1])),
        slowest_replica=prediction.slowest_replica,
        communication={
            name: {"calls": round(calls), "bytes": round(size)} for name, (calls, size) in prediction.traffic.items()
        },
        settings=prediction.setup.settings(),
    )


def hardware_for(recipe: Recipe, asked: str | os.PathLike[str] | None, calibrate: bool, reporter: Reporter) -> Hardware:
    """The hardware that was asked for, else the recipe's, else this machine's. One without a GPU plans for H100s."""
    settings = recipe.train
    if asked is not None:
        settings = replace(settings, hardware=str(local_path("--hardware", asked)))
    wants_gpu = settings.device != "cpu"
    device = "cuda" if wants_gpu and torch.cuda.is_available() else "cpu"
    if calibrate:
        return _calibrate(local_hardware(settings, device), device, Path(recipe.output) / CALIBRATED, reporter)
    if wants_gpu and device == "cpu" and not settings.hardware:
        return read_hardware("h100")
    return local_hardware(settings, device)


def _calibrate(preset: Hardware, device: str, file: Path, reporter: Reporter) -> Hardware:
    """Replaces the preset's rates by measured ones, and writes the result to `file`."""
    if device != preset.device:
        raise MotleyError(f"--calibrate: measures the local device, which is no {preset.name}; leave one of them out")
    reporter.note("Measuring the local device")
    hardware = calibrated(preset, torch.device(device))
    write_file("output", file, CALIBRATED_HEADER + hardware.as_yaml(), signature=CALIBRATED_HEADER)
    reporter.note(f"{hardware.as_yaml()}Links keep the preset's rates. Use this again with --hardware {file}")
    return hardware

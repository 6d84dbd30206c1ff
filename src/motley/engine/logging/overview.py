"""What a run keeps about its data and its ranks, so that a report needs neither the data nor the models."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from motley.engine.input.summary import summarise
from motley.engine.job import Job
from motley.engine.logging.rank_table import HEADER
from motley.engine.runtime.world import World

BINS = 40  # of the histogram of the samples' lengths


def overview(job: Job, rows: Sequence[Sequence[str]], world: World) -> dict[str, Any]:
    """The content of `overview.json`. `rows` are those of the table of which rank holds what."""
    assert job.train is not None
    summary = asdict(summarise(job.train, job.assembly, packed_steps=0))
    longest = summary["lengths"]["most"]
    bin_width = math.ceil((longest + 1) / BINS)
    return {
        "device": torch.cuda.get_device_name() if world.device.type == "cuda" else "CPU",
        "ranks": job.topology.world,
        "holders": [dict(zip(HEADER, row, strict=True)) for row in rows],
        "data": {name: value for name, value in summary.items() if "pack" not in name},  # no step was packed for it
        "lengths": {"width": bin_width, "samples": np.bincount(job.train.tokens // bin_width).tolist()},
    }

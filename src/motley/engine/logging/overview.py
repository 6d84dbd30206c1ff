"""What a run keeps about its data and its ranks, so that a report needs neither the data nor the models."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from motley.engine.input.summary import summarise
from motley.engine.job import Job
from motley.engine.logging.rank_table import HEADER
from motley.engine.runtime.world import World

BINS = 40


def overview(job: Job, rows: Sequence[Sequence[str]], world: World) -> dict[str, Any]:
    assert job.train is not None
    data = asdict(summarise(job.train, job.assembly, packed_steps=0))
    width = -(-(data["lengths"]["most"] + 1) // BINS)
    return {
        "device": torch.cuda.get_device_name() if world.device.type == "cuda" else "CPU",
        "ranks": job.topology.world,
        "holders": [dict(zip(HEADER, row, strict=True)) for row in rows],
        "data": {name: value for name, value in data.items() if "pack" not in name},
        "lengths": {"width": width, "samples": np.bincount(job.train.tokens // width).tolist()},
    }

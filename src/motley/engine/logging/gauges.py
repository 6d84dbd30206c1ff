"""What each rank measures of a step. The figures travel in the step's one all-reduce."""

import resource
import sys
from typing import NamedTuple

import numpy as np
import torch

from motley.engine.runtime.world import World
from motley.schedule.timeline import EXCHANGE, PIPELINE
from motley.schedule.topology import Topology


class Gauges(NamedTuple):
    peak_bytes: float
    # Seconds that the rank waited for each of these.
    data: float
    exchange: float
    pipeline: float


def read_gauges(world: World, data_wait: float) -> np.ndarray:
    """[ranks, gauges], with zeros for the other ranks, so that a sum over all ranks gathers them."""
    peak_bytes = _peak_bytes(world.device)
    waited = world.stopwatch.waited()
    gauges = np.zeros((world.everyone.size, len(Gauges._fields)))
    gauges[world.rank] = Gauges(peak_bytes, data_wait, waited.get(EXCHANGE, 0.0), waited.get(PIPELINE, 0.0))
    return gauges


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts in bytes, and Linux in KiB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def gauge_metrics(gauges: np.ndarray, topology: Topology) -> dict[str, float]:
    """A step's metrics of memory and waiting, from all ranks' gauges.

    An encoder with ranks of its own is meant to have time to spare, so its waits for the LLM are left out.
    """
    largest = Gauges(*gauges.max(axis=0).tolist())
    llm_mean = Gauges(*gauges[list(topology.llm.ranks)].mean(axis=0).tolist())
    return {
        "peak_gib": largest.peak_bytes / 2**30,
        "data_wait_s": largest.data,
        "exchange_wait_s": llm_mean.exchange,
        "pipeline_wait_s": llm_mean.pipeline,
    }


def expert_metrics(loads: np.ndarray) -> dict[str, float]:
    """How unevenly a step's tokens were routed. `loads` is [layers, experts], in tokens."""
    routed = loads[loads.any(axis=1)]  # the layers that had any
    if not len(routed):
        return {}
    busiest = (routed.max(axis=1) / routed.mean(axis=1)).max()
    return {"busiest_expert": float(busiest), "idle_experts": float((routed == 0).mean())}

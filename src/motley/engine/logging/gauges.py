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
    data: float  # seconds of waiting, as the next two
    exchange: float
    pipeline: float


def read_gauges(world: World, data_wait: float) -> np.ndarray:
    """[ranks, gauges], with zeros for the other ranks."""
    if world.device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    waited, gauges = world.stopwatch.waited(), np.zeros((world.everyone.size, len(Gauges._fields)))
    gauges[world.rank] = Gauges(peak, data_wait, waited.get(EXCHANGE, 0.0), waited.get(PIPELINE, 0.0))
    return gauges


def gauge_metrics(gauges: np.ndarray, topology: Topology) -> dict[str, float]:
    """An encoder with ranks of its own is meant to have time to spare, so its waits for the LLM are left out."""
    most, llm = Gauges(*gauges.max(axis=0).tolist()), Gauges(*gauges[list(topology.llm.ranks)].mean(axis=0).tolist())
    return {
        "peak_gib": most.peak_bytes / 2**30,
        "data_wait_s": most.data,
        "exchange_wait_s": llm.exchange,
        "pipeline_wait_s": llm.pipeline,
    }


def expert_metrics(loads: np.ndarray) -> dict[str, float]:
    """`loads` is [layers, experts], in tokens."""
    if not len(routed := loads[loads.any(axis=1)]):
        return {}
    busiest = (routed.max(axis=1) / routed.mean(axis=1)).max()
    return {"busiest_expert": float(busiest), "idle_experts": float((routed == 0).mean())}

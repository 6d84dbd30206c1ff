"""A module's passes under one setup, in seconds: its stages' costs, with the interconnect and FSDP's overlap."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from motley.planner.cost.costs import CostModel, StageCost
from motley.planner.cost.links import (
    BYTES,
    CALLS,
    COLLECTIVES,
    GROUPS,
    SILENCE,
    SUM,
    Interconnect,
    Traffic,
    group_shapes,
    traffic_seconds,
)
from motley.planner.cost.loads import LOGIT_CHUNKS, NOTHING, ONE, ROWS, Counts, Form
from motley.planner.cost.terms import Cost
from motley.recipe.schema import Recompute
from motley.schedule.topology import Grid

BACKWARD_LAUNCH = 1.5  # the host's time for a backward pass, against a forward pass
INTERFERENCE = 0.2  # of a hidden collective's time, what the kernels beside it lose, since it takes multiprocessors


class PassKind(NamedTuple):
    """The direction of a pass, and what happens to the weights and gradients in it."""

    backward: bool
    gathers_outer: bool = False  # FSDP all-gathers the weights outside the layers
    gathers_layers: bool = False
    last: bool = False  # it is the step's last backward pass, in which FSDP reduces all gradients
    accumulates: bool = False  # its gradients are added to those of earlier microbatches


class PassCost(NamedTuple):
    compute: Form  # seconds on the device
    exposed_comm: Form  # seconds of collectives that it waits for
    overlapped_comm: float  # seconds of collectives that can hide behind its compute
    launch: float  # seconds on the host
    traffic: tuple[Traffic, ...]
    lockstep: int  # so many neighbouring ranks wait for each other in its collectives
    block_comm: Form = NOTHING  # seconds of collectives that can hide behind `block_cover` alone
    block_cover: Form = NOTHING

    def seconds(self, counts: Counts) -> tuple[np.ndarray, np.ndarray]:
        """The time of its compute, and that of the communication which this does not hide."""
        compute = np.maximum(counts @ self.compute, self.launch)
        in_blocks = _not_hidden(counts @ self.block_comm, counts @ self.block_cover)
        return compute, counts @ self.exposed_comm + in_blocks + _not_hidden(self.overlapped_comm, compute)


def _not_hidden(comm: np.ndarray | float, cover: np.ndarray) -> np.ndarray:
    return comm - (1 - INTERFERENCE) * np.minimum(comm, cover)


class _Collectives(NamedTuple):
    traffic: tuple[Traffic, ...]
    seconds: float


class ModuleCost:
    """The LLM or an encoder, on its grid. `stages` has the layers of each virtual stage, or None for all layers."""

    def __init__(
        self,
        module: str,
        grid: Grid,
        stages: Sequence[range | None],
        recompute: Recompute,
        offload: bool,
        model: CostModel,
        interconnect: Interconnect,
    ) -> None:
        self.model = model
        self.grid = grid
        self.settings = model.layer_settings(module, grid, recompute, offload)
        self.reshards = self.settings.grid.reshard
        self.stages = [model.stage(module, self.settings, layers) for layers in stages]
        self.groups_in_use = np.array([group.size > 1 for group in group_shapes(grid)])
        self._prices = interconnect.module_prices(grid)
        self.pass_cost = cache(self._pass_cost)

    def stages_on(self, pp_rank: int) -> list[StageCost]:
        return self.stages[pp_rank :: self.grid.pp]

    def update_seconds(self, pp_rank: int) -> float:
        return self.model.update_seconds(sum(stage.total.trained for stage in self.stages_on(pp_rank)))

    def with_logit_chunks(self, counts: Counts) -> Counts:
        """The counts of some packs, with the number of chunks that the loss cuts each one's logits into."""
        logits = counts @ ROWS / self.grid.cp * self.stages[-1].outer.vocabulary
        chunks = np.maximum(np.ceil(logits / self.model.logits_per_chunk), 1)
        return counts + chunks[..., None] * LOGIT_CHUNKS

    def finish_cost(self, pp_rank: int, projector_traffic: Traffic = SILENCE) -> PassCost:
        """The all-reduces that follow a step's last backward pass."""
        traffic = projector_traffic.copy()
        all_reduce = COLLECTIVES.index(SUM)
        for stage in self.stages_on(pp_rank):
            traffic += stage.total.finish_traffic
            # In these groups a stage sums all its layers' tensors in one flat buffer, so the layers count no calls.
            for group in (GROUPS.index("tp"), GROUPS.index("stage")):
                if stage.total.finish_traffic[all_reduce, group, BYTES].any():
                    traffic[all_reduce, group, CALLS] += ONE
        return PassCost(
            compute=NOTHING,
            exposed_comm=traffic_seconds(traffic, self._prices),
            overlapped_comm=0.0,
            launch=0.0,
            traffic=(traffic,),
            lockstep=self.grid.slices,
        )

    def _pass_cost(self, stage: StageCost, kind: PassKind) -> PassCost:
        total = stage.total
        if kind.backward:
            compute, traffic = total.backward, total.backward_traffic
            overlapped, cover = total.backward_overlapped, total.backward_cover
            launch = total.launch * (BACKWARD_LAUNCH if self.settings.recompute == "none" else BACKWARD_LAUNCH + 1)
        else:
            compute, traffic = total.forward, total.forward_traffic
            overlapped, cover = total.forward_overlapped, total.forward_cover
            launch = total.launch
        if kind.gathers_layers:
            compute = compute + stage.layers.rounding * ONE
        if kind.accumulates:
            compute = compute + total.accumulation * ONE

        outer = self._fsdp_collectives(stage.outer.cost, kind.gathers_outer, kind)
        tail = self._fsdp_collectives(stage.outer.tail, kind.gathers_outer, kind)
        layers = self._fsdp_collectives(stage.layers, kind.gathers_layers, kind)
        # Nothing hides those of what precedes the layers, nor the first layer's gather or the last one's reduction.
        exposed = outer.seconds - tail.seconds + layers.seconds / max(stage.layer_count, 1)

        grid = self.grid
        lockstep = math.lcm(grid.slices, grid.ep)
        if kind.last and total.summed_gradients:
            lockstep = grid.stage_size
        elif outer.seconds or layers.seconds:
            lockstep = math.lcm(lockstep, grid.stage_size // grid.replicate)
        return PassCost(
            compute=compute,
            exposed_comm=traffic_seconds(traffic, self._prices) + exposed * ONE,
            overlapped_comm=outer.seconds + layers.seconds - exposed,
            launch=launch,
            traffic=(traffic, overlapped, *outer.traffic, *layers.traffic),
            lockstep=lockstep,
            block_comm=traffic_seconds(overlapped, self._prices),
            block_cover=cover,
        )

    def _fsdp_collectives(self, cost: Cost, gathers: bool, kind: PassKind) -> _Collectives:
        traffic = []
        if gathers:
            traffic.append(cost.fsdp_gather)
        if kind.backward:
            traffic.append(cost.fsdp_reduce)
        if kind.last:
            traffic.append(cost.fsdp_last_reduce)
        seconds = 0.0
        for collective in traffic:
            seconds += float(traffic_seconds(collective, self._prices) @ ONE)
        return _Collectives(tuple(traffic), seconds)

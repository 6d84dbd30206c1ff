"""A module under one setup: its stages' costs in seconds, with the machine's links and FSDP's overlap."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from motley.planner.cost.costs import Costs, StageCost
from motley.planner.cost.links import GROUPS, OPERATIONS, SILENCE, SUM, Links, Traffic, groups_of, seconds
from motley.planner.cost.loads import LOGIT_CHUNKS, NOTHING, ONE, ROWS, Form, Load
from motley.schedule.topology import Grid


class Occasion(NamedTuple):
    """Which pass it is, and what FSDP does in it."""

    backward: bool
    gathers_rest: bool = False
    gathers_layers: bool = False
    reduces: bool = False
    last: bool = False
    sums: bool = False  # its gradients join earlier ones


class Pass(NamedTuple):
    compute: Form
    comm: Form  # seconds that it waits for collectives
    beside: float  # seconds of collectives that can hide behind it
    launching: float
    messages: tuple[Traffic, ...]
    together: int  # so many neighbouring ranks wait for each other

    def seconds(self, load: Load) -> tuple[np.ndarray, np.ndarray]:
        """Of computing, and of communication that is not hidden."""
        compute = np.maximum(load @ self.compute, self.launching)
        return compute, load @ self.comm + np.maximum(self.beside - compute, 0)


class Priced:
    def __init__(
        self, module: str, grid: Grid, stages: Sequence[range | None], recompute: bool, costs: Costs, links: Links
    ) -> None:
        self.costs, self.grid, self.split = costs, grid, costs.split(module, grid, recompute)
        self.reshards, self.tariff = self.split.grid.reshard, links.tariff(self.grid)
        self.stages = [costs.stage(module, self.split, own) for own in stages]
        self.in_use = np.array([reach.size > 1 for reach in groups_of(self.grid).values()])  # by group
        self.price, self._messages = cache(self._price), cache(self._messages_of)

    def with_chunks(self, load: Load) -> Load:
        """With the count of chunks that the loss cuts each pack's logits into."""
        logits = load @ ROWS / self.grid.cp * self.stages[-1].vocabulary
        return load + np.maximum(np.ceil(logits / self.costs.chunk_logits), 1)[..., None] * LOGIT_CHUNKS

    def _messages_of(self, stage: StageCost) -> tuple[list[Traffic], np.ndarray]:
        """FSDP's three kinds for the rest and then for the layers; and their seconds."""
        costs = stage.rest, stage.layers
        messages = [own for cost in costs for own in (cost.gather, cost.reduce, cost.between_copies)]
        return messages, np.array([seconds(own, self.tariff) @ ONE for own in messages])

    def _price(self, stage: StageCost, occasion: Occasion) -> Pass:
        total, (fsdp, took) = stage.total, self._messages(stage)
        own = total.back if occasion.backward else total.onward
        reductions = occasion.reduces, occasion.last
        sent = [occasion.gathers_rest, *reductions, occasion.gathers_layers, *reductions]
        # Nothing hides what is outside the layers, nor the first layer's gather or the last one's reduction.
        rest, layers = (took * sent).reshape(2, -1).sum(axis=1).tolist()
        bare = rest + layers / max(stage.count, 1)
        copied = occasion.gathers_layers * 2 * stage.layers.gathered + occasion.reduces * 6 * total.unreduced
        sums = total.summing if occasion.sums and not self.reshards else 0
        compute = (total.backward if occasion.backward else total.forward) + self.costs.device.moving(copied * ONE)

        grid = self.grid
        together = math.lcm(grid.slices, grid.ep)
        if occasion.last and total.unreduced:
            together = grid.stage_size
        elif rest or layers:
            together = math.lcm(together, grid.stage_size // grid.replicate)
        launching = total.launching * (1.5 + self.split.recompute if occasion.backward else 1)
        comm = seconds(own, self.tariff) + bare * ONE
        return Pass(compute + sums * ONE, comm, rest + layers - bare, launching, (own, *compress(fsdp, sent)), together)

    def finish(self, place: int, more: Traffic = SILENCE) -> Pass:
        """Of the ranks at this place in the pipeline. A stage sends one message for each group."""
        traffic = more.copy()
        for stage in self.stages[place :: self.grid.pp]:
            traffic += (own := stage.total.finish)
            for group in (GROUPS.index("tp"), GROUPS.index("stage")):
                traffic[OPERATIONS.index(SUM), group, 0] += own[OPERATIONS.index(SUM), group, 1].any() * ONE
        return Pass(NOTHING, seconds(traffic, self.tariff), 0.0, 0.0, (traffic,), self.grid.slices)

    def trained(self, place: int) -> float:
        return sum(stage.total.trained for stage in self.stages[place :: self.grid.pp])

"""A step's events in their global order, with a clock for each rank.

As in a real step, a transfer or an exchange is posted at its place and waited for where its rows are first used.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from motley.planner.cost.costs import Costs
from motley.planner.cost.links import ALL_TO_ALL, OPERATIONS, SILENCE, SUM, Links, Reach
from motley.planner.cost.loads import NOTHING, ONE, ROWS, TOKENS, Load
from motley.planner.cost.memory import as_index
from motley.planner.cost.priced import Occasion, Pass, Priced
from motley.planner.setup import Setup
from motley.recipe.schema import LLM
from motley.schedule import actions
from motley.schedule.plan import Plan
from motley.schedule.timeline import COMMUNICATION, ENCODERS, EXCHANGE, PIPELINE, REPLICAS, UPDATE, Span

Ranks = slice | np.ndarray
TURNAROUND = 1.5e-3  # seconds between two steps in which the device has nothing to do


class Step(NamedTuple):
    plan: Plan
    packs: Load  # [microbatches, replicas, counts]
    waves: dict[str, dict[int, Load]]  # by encoder and wave, [replicas, counts]
    rows: dict[str, dict[int, np.ndarray]]  # the same, [2]: all features, and the most for one LLM replica


@dataclass
class Tally:
    """Sums over all ranks."""

    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by what they are spent on
    traffic: np.ndarray = field(default_factory=lambda: np.zeros((len(OPERATIONS), 2)))  # calls and bytes


class Clock:
    def __init__(self, setup: Setup, modules: Mapping[str, Priced], links: Links, running: bool) -> None:
        """`running`: the steps are from the middle of a run, and not its first and last."""
        self.setup, self.modules, self.links, self.running = setup, modules, links, running
        self.topology, self.llm, self.tally = setup.topology, modules[LLM], Tally()
        self.costs: Costs = self.llm.costs
        self.stage_ranks = [as_index(self.llm.grid.stage(stage)) for stage in range(self.llm.grid.stages)]
        self.row_bytes = self.costs.anatomy.llm.width * self.costs.device.itemsize
        # Frozen weights stay gathered from step to step, unless a backward pass drops them.
        self._frozen = {name for name in modules if not self.costs.anatomy.body(name).spec.trains}
        self._gathered = {(name, 0, unit) for name in self._frozen - {LLM} if running for unit in ("rest", "layers")}
        self._ahead = {name: depth * running for name, depth in setup.prefetch.items()}  # waves in each queue

    def run(self, steps: Sequence[Step], spans: list[list[Span]] | None = None) -> Iterator[tuple[float, float]]:
        """Each step's seconds, and its slowest replica's computing against the mean's. `spans` get the first one's."""
        again = list(steps) * max([0, *self.setup.prefetch.values()]) if self.running else []  # for prefetch to read
        for number, step in enumerate(steps):
            self.step, self.spans, self.packs = step, None if number else spans, self.llm.with_chunks(step.packs)
            self._later = [*steps[number + 1 :], *again]
            self.now, self.busy = np.zeros(self.topology.world), np.zeros(self.llm.grid.dp)
            self._arrivals: dict[object, float | np.ndarray] = {}
            self._flights: dict[int, deque[np.ndarray]] = defaultdict(deque)
            self._links_free: dict[int, np.ndarray] = {}
            for action in step.plan.events:
                self._perform(action)
            self._update()
            self._gathered = {unit for unit in self._gathered if unit[0] in self._frozen}
            yield float(self.now.max()), float(self.busy.max() / self.busy.mean())

    def _perform(self, action: actions.Action) -> None:
        match action:
            case actions.Encode(name, wave) if self._ahead[name]:
                self._ahead[name] -= 1
            case actions.Encode(name, wave):
                self._encode(name, self.step.waves[name][wave], action)
            case actions.Prefetch(name, wave):
                depth, queued = self.setup.prefetch[name], self._ahead[name]
                later = [load for own, load in self.step.waves[name].items() if own > wave]
                later += [load for step in self._later[:depth] for load in step.waves[name].values()]
                for load in later[queued:depth]:
                    self._encode(name, load, action)
                    self._ahead[name] += 1
            case actions.Project(name, wave):
                self._project(name, wave, action)
            case actions.ExchangeAction(name, wave):
                self._cross(name, wave, action)
            case actions.EncoderBackward(name, wave):
                module, waves = self.modules[name], self.step.waves[name]
                self._wait(as_index(module.grid.ranks), self._arrivals[actions.Return(name, wave)], EXCHANGE)
                self._project(name, wave, action)
                if self.costs.anatomy.towers[name].body.spec.trains:
                    occasion = self._occasion(name, 0, True, wave == min(waves), wave == max(waves))
                    self._pass(module, 0, module.price(module.stages[0], occasion), waves[wave], action)
            case actions.StageAction(stage, microbatch):
                self._stage(stage, microbatch, action)
            case actions.Transfer():
                self._transfer(action)
            case actions.Finish(name):
                module = self.modules[name]
                more = SILENCE if name == LLM else self.costs.projector(name, module.grid.tp).finish
                for place in range(module.grid.pp):
                    self._pass(module, place, module.finish(place, more), np.tile(ONE, (module.grid.dp, 1)), action)

    def _occasion(self, name: str, stage: int, backward: bool, first: bool = False, last: bool = False) -> Occasion:
        """Follows which weights FSDP has gathered."""
        rest, layers, reshards = (name, stage, "rest"), (name, stage, "layers"), self.modules[name].reshards
        gathers = rest not in self._gathered, reshards or layers not in self._gathered
        self._gathered |= {rest, layers}
        if backward and (reshards or last):
            self._gathered -= {rest, layers}
        return Occasion(backward, *gathers, backward and (reshards or last), last, backward and not first)

    def _encode(self, name: str, load: Load, action: actions.Action) -> None:
        module = self.modules[name]
        cost = module.price(module.stages[0], self._occasion(name, 0, False))
        self._pass(module, 0, cost, load, action)

    def _project(self, name: str, wave: int, action: actions.Action) -> None:
        module = self.modules[name]
        cost = self.costs.projector(name, module.grid.tp)
        compute = cost.forward if isinstance(action, actions.Project) else cost.backward
        silent = Pass(compute, NOTHING, 0, cost.launching, (SILENCE,), 1)
        self._pass(module, 0, silent, self.step.waves[name][wave], action)

    def _stage(self, stage: int, microbatch: int, action: actions.StageAction) -> None:
        ranks, backward = self.stage_ranks[stage], isinstance(action, actions.Backward)
        if action in self._arrivals:
            self._wait(ranks, self._arrivals.pop(action), PIPELINE)
        for name in self.topology.encoders if stage == 0 and not backward else ():
            self._wait(ranks, self._arrivals.get(actions.Exchange(name, microbatch // self.setup.wave), 0), EXCHANGE)
        occasion = self._occasion(LLM, stage, backward, microbatch == 0, backward and microbatch == len(self.packs) - 1)
        cost = self.llm.price(self.llm.stages[stage], occasion)
        self.busy += self._pass(self.llm, stage, cost, self.packs[microbatch], action)

    def _pass(self, module: Priced, stage: int, cost: Pass, load: Load, action: actions.Action) -> np.ndarray:
        """Returns each replica's seconds of computing."""
        grid, (compute, comm) = module.grid, cost.seconds(load)
        ranks = self.stage_ranks[stage] if module is self.llm else as_index(grid.ranks)
        self._wait(ranks, _latest(self.now[ranks], cost.together), REPLICAS)
        own = np.repeat(compute + comm, grid.slices)
        took = _latest(own, cost.together)
        self.tally.seconds[LLM if module is self.llm else ENCODERS] += compute.sum() * grid.slices
        self.tally.seconds[COMMUNICATION] += comm.sum() * grid.slices
        self.tally.seconds[REPLICAS] += (took - own).sum()
        self.tally.traffic += module.in_use @ (sum(cost.messages) @ load.sum(axis=0)) * grid.slices
        self._advance(ranks, took, action)
        return compute

    def _transfer(self, action: actions.Transfer) -> None:
        grid, flights = self.llm.grid, self._flights[action.stage]
        ends = self.stage_ranks[action.stage : action.stage + 2]
        if len(flights) == grid.transfers_ahead(action.stage):
            earlier = flights.popleft()
            for ranks in ends:
                self._wait(ranks, earlier, PIPELINE)
        microbatches = [own for own in (action.forward, action.backward) if own is not None]
        sizes = [self.packs[own] @ TOKENS * self.row_bytes for own in microbatches]
        took = self.links.between(np.repeat(np.max(sizes, axis=0), grid.slices) / grid.slices, len(grid.ranks))
        posted = np.maximum(self.now[ends[0]], self.now[ends[1]])
        link = action.stage % grid.pp
        flights.append(done := np.maximum(posted, self._links_free.get(link, 0)) + took)
        self._links_free[link] = done
        if action.forward is not None:
            self._arrivals[actions.Forward(action.stage + 1, action.forward)] = done
        if action.backward is not None:
            self._arrivals[actions.Backward(action.stage, action.backward)] = done
        self.tally.traffic[OPERATIONS.index(ALL_TO_ALL)] += 2 * len(done), np.sum(sizes)

    def _cross(self, name: str, wave: int, action: actions.ExchangeAction) -> None:
        members, grid = self.topology.exchange_ranks(name), self.modules[name].grid
        ranks, (total, for_one) = as_index(members), self.step.rows[name][wave]
        self._wait(ranks, self._arrivals.get(name, 0), EXCHANGE)  # the one before
        took = 0.0
        if len(members) > 1:
            rows = max((self.step.waves[name][wave] @ ROWS).max() / grid.tp, for_one / self.llm.grid.slices)
            took = self.links.prices(Reach(len(members)))[OPERATIONS.index(ALL_TO_ALL)] @ (1, rows * self.row_bytes)
            self.tally.traffic[OPERATIONS.index(ALL_TO_ALL)] += len(members), total * self.row_bytes
        self._arrivals[name] = self._arrivals[action] = self.now[ranks].max() + took

    def _update(self) -> None:
        """What a rank waits for the last of all is put down to the reason for that rank's delay."""
        topology, everyone = self.topology, slice(None)
        for ranks in self.stage_ranks[: topology.llm.pp]:
            self._wait(ranks, self.now[ranks].max(), REPLICAS)
        self._wait(as_index(topology.llm.ranks), self.now[as_index(topology.llm.ranks)].max(), PIPELINE)
        self._wait(everyone, self.now.max(), EXCHANGE)

        took, size = np.full(topology.world, TURNAROUND), 8 * self.costs.anatomy.agreed(topology.world)
        took += self.links.prices(Reach(topology.world))[OPERATIONS.index(SUM)] @ (1, size)
        self.tally.traffic[OPERATIONS.index(SUM)] += np.array([1, size]) * topology.world * (topology.world > 1)
        for name, module in self.modules.items():
            for place in range(module.grid.pp if name in self.step.plan.learners else 0):
                took[as_index(module.grid.stage(place))] += self.costs.update_seconds(module.trained(place))
        self.tally.seconds[UPDATE] += took.max() * topology.world
        self._advance(everyone, np.full_like(took, took.max()), UPDATE)

    def _wait(self, ranks: Ranks, until: float | np.ndarray, cause: str) -> None:
        waits = np.maximum(until - self.now[ranks], 0)
        if total := waits.sum():
            self.tally.seconds[cause] += total
            self._advance(ranks, waits, cause)

    def _advance(self, ranks: Ranks, seconds: np.ndarray, what: actions.Action | str) -> None:
        if self.spans is not None:
            numbers, starts = np.arange(len(self.now))[ranks].tolist(), self.now[ranks].tolist()
            for rank, start, took in zip(numbers, starts, seconds.tolist(), strict=True):
                if took > 1e-9:
                    self.spans[rank].append(Span(what, start, start + took))
        self.now[ranks] += seconds


def _latest(times: np.ndarray, together: int) -> np.ndarray:
    return times if together == 1 else np.repeat(times.reshape(-1, together).max(axis=1), together)

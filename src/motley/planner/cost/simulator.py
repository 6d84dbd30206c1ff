"""Simulates steps: it walks their actions in the global order, with a clock for each rank.

As in a real step, a transfer or an exchange is posted at its place, and waited for where its rows are first used.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from motley.parallel.setup import Setup
from motley.planner.cost.links import ALL_TO_ALL, COLLECTIVES, SILENCE, SUM, Interconnect
from motley.planner.cost.loads import NOTHING, ONE, ROWS, TOKENS, Counts
from motley.planner.cost.memory import as_index
from motley.planner.cost.passes import ModuleCost, PassCost, PassKind
from motley.recipe.schema import LLM
from motley.schedule import actions
from motley.schedule.plan import Plan
from motley.schedule.timeline import COMMUNICATION, ENCODERS, EXCHANGE, PIPELINE, REPLICAS, UPDATE, TimeSpan

Ranks = slice | np.ndarray  # an index into an array that is by rank
Seconds = float | np.ndarray  # for all of some ranks, or for each
STEP_OVERHEAD = 1.5e-3  # seconds between two steps in which the device has nothing to do


class WaveWork(NamedTuple):
    """One encoder's items in one wave."""

    counts: Counts  # [encoder replicas, counts]
    rows: int  # of features, in all
    most_rows_received: float  # by one LLM replica


class StepWork(NamedTuple):
    plan: Plan
    packs: Counts  # [microbatches, replicas, counts]
    waves: dict[str, dict[int, WaveWork]]  # [encoder][wave]


class StepTime(NamedTuple):
    seconds: float
    slowest_replica: float  # the busiest LLM replica's compute, over the mean


class StepSimulator:
    """With `mid_run`, the steps are from the middle of a run: frozen weights are gathered, and prefetch queues full."""

    def __init__(
        self, setup: Setup, modules: Mapping[str, ModuleCost], interconnect: Interconnect, mid_run: bool
    ) -> None:
        self.setup = setup
        self.topology = setup.topology
        self.modules = modules
        self.llm = modules[LLM]
        self.model = self.llm.model
        self.interconnect = interconnect
        self.mid_run = mid_run
        self.stage_ranks = [as_index(self.llm.grid.stage(stage)) for stage in range(self.llm.grid.stages)]

        # The results, summed over all ranks and steps.
        self.seconds: dict[str, float] = defaultdict(float)  # by what they are spent on
        self.traffic = np.zeros((len(COLLECTIVES), 2))  # calls and bytes

        # What lasts from step to step. Frozen weights stay gathered, but for the layers of a module that reshards.
        self._frozen = {name for name in modules if not self.model.anatomy.body(name).spec.trains}
        self._gathered: set[tuple[str, int]] = set()  # the modules' stages whose weights FSDP has gathered
        self._prefetched = dict.fromkeys(setup.prefetch, 0)  # the waves in each encoder's queue
        if mid_run:
            self._gathered = {(name, stage) for name in self._frozen for stage in range(len(modules[name].stages))}
            self._prefetched = dict(setup.prefetch)

    def run(self, steps: Sequence[StepWork], spans: list[list[TimeSpan]] | None = None) -> Iterator[StepTime]:
        """Simulate the steps in turn. The first one's timeline is added to `spans`, which is by rank."""
        beyond: list[StepWork] = []  # what prefetch reads after the last step: the same steps again
        if self.mid_run:
            beyond = list(steps) * max(self.setup.prefetch.values(), default=0)
        for index, step in enumerate(steps):
            self._begin(step, later_steps=[*steps[index + 1 :], *beyond], spans=spans if index == 0 else None)
            for action in step.plan.events:
                self._perform(action)
            self._update()
            self._gathered = {(name, stage) for name, stage in self._gathered if name in self._frozen}
            slowest_replica = self._replica_compute.max() / self._replica_compute.mean()
            yield StepTime(float(self._clocks.max()), float(slowest_replica))

    def _begin(self, step: StepWork, later_steps: list[StepWork], spans: list[list[TimeSpan]] | None) -> None:
        self._step = step
        self._later_steps = later_steps
        self._spans = spans
        self._packs = self.llm.with_logit_chunks(step.packs)
        self._clocks = np.zeros(self.topology.world)
        self._replica_compute = np.zeros(self.llm.grid.dp)
        # When things end that were posted without waiting:
        self._input_ready: dict[actions.StageAction, np.ndarray] = {}
        self._exchange_done: dict[actions.ExchangeAction, float] = {}
        self._last_exchange_done: dict[str, float] = {}  # by encoder
        self._transfers_in_flight: dict[int, deque[np.ndarray]] = defaultdict(deque)  # by stage
        self._link_free: dict[int, np.ndarray] = {}  # by pipeline rank, of its link to the next

    def _perform(self, action: actions.Action) -> None:
        match action:
            case actions.Encode(name, _) if self._prefetched[name]:
                self._prefetched[name] -= 1
            case actions.Encode(name, wave):
                self._encode(self._step.waves[name][wave], action)
            case actions.Prefetch():
                self._prefetch(action)
            case actions.Project():
                self._project(action)
            case actions.ExchangeAction():
                self._exchange(action)
            case actions.EncoderBackward():
                self._encoder_backward(action)
            case actions.StageAction():
                self._llm_pass(action)
            case actions.Transfer():
                self._transfer(action)
            case actions.Finish():
                self._finish(action)

    def _next_pass(self, name: str, stage: int, backward: bool, first: bool = False, last: bool = False) -> PassCost:
        """The cost of a stage's next pass, given what FSDP has gathered so far. It may be the `first` or `last`."""
        module = self.modules[name]
        was_gathered = (name, stage) in self._gathered
        self._gathered.add((name, stage))
        kind = PassKind(
            backward=backward,
            gathers_outer=not was_gathered,
            gathers_layers=module.reshards or not was_gathered,
            last=backward and last,
            accumulates=backward and not first,
        )
        return module.pass_cost(module.stages[stage], kind)

    def _encode(self, wave: WaveWork, action: actions.WaveAction) -> None:
        cost = self._next_pass(action.encoder, 0, backward=False)
        self._run_pass(self.modules[action.encoder], 0, cost, wave.counts, action)

    def _prefetch(self, action: actions.Prefetch) -> None:
        name = action.encoder
        depth = self.setup.prefetch[name]
        upcoming = [work for wave, work in self._step.waves[name].items() if wave > action.wave]
        for step in self._later_steps[:depth]:
            upcoming += step.waves[name].values()
        for work in upcoming[self._prefetched[name] : depth]:
            self._encode(work, action)
            self._prefetched[name] += 1

    def _project(self, action: actions.Project | actions.EncoderBackward) -> None:
        """The projector's forward or backward pass."""
        module = self.modules[action.encoder]
        projector = self.model.projector(action.encoder, module.grid.tp)
        cost = PassCost(
            compute=projector.forward if isinstance(action, actions.Project) else projector.backward,
            exposed_comm=NOTHING,
            overlapped_comm=0,
            launch=projector.launch,
            traffic=(SILENCE,),
            lockstep=1,
        )
        self._run_pass(module, 0, cost, self._step.waves[action.encoder][action.wave].counts, action)

    def _encoder_backward(self, action: actions.EncoderBackward) -> None:
        name, wave = action.encoder, action.wave
        module = self.modules[name]
        self._wait(as_index(module.grid.ranks), self._exchange_done[actions.Return(name, wave)], EXCHANGE)
        self._project(action)
        if name not in self._frozen:
            waves = self._step.waves[name]
            cost = self._next_pass(name, 0, backward=True, first=wave == min(waves), last=wave == max(waves))
            self._run_pass(module, 0, cost, waves[wave].counts, action)

    def _llm_pass(self, action: actions.StageAction) -> None:
        stage, microbatch = action.stage, action.microbatch
        ranks = self.stage_ranks[stage]
        backward = isinstance(action, actions.Backward)
        if action in self._input_ready:
            self._wait(ranks, self._input_ready.pop(action), PIPELINE)
        if stage == 0 and not backward:
            for name in self.topology.encoders:
                exchange = actions.Exchange(name, microbatch // self.setup.wave)
                self._wait(ranks, self._exchange_done.get(exchange, 0), EXCHANGE)
        cost = self._next_pass(LLM, stage, backward, first=microbatch == 0, last=microbatch == len(self._packs) - 1)
        self._replica_compute += self._run_pass(self.llm, stage, cost, self._packs[microbatch], action)

    def _finish(self, action: actions.Finish) -> None:
        module = self.modules[action.module]
        projector_traffic = SILENCE
        if action.module != LLM:
            projector_traffic = self.model.projector(action.module, module.grid.tp).finish_traffic
        once_on_each_replica = np.tile(ONE, (module.grid.dp, 1))
        for pp_rank in range(module.grid.pp):
            cost = module.finish_cost(pp_rank, projector_traffic)
            self._run_pass(module, pp_rank, cost, once_on_each_replica, action)

    def _run_pass(
        self, module: ModuleCost, stage: int, cost: PassCost, counts: Counts, action: actions.Action
    ) -> np.ndarray:
        """Move a stage's clocks over a pass. `counts` is by replica. Returns each replica's seconds of compute."""
        is_llm = module is self.llm
        ranks = self.stage_ranks[stage] if is_llm else as_index(module.grid.ranks)
        ranks_per_replica = module.grid.slices
        compute, comm = cost.seconds(counts)

        self._wait(ranks, _group_max(self._clocks[ranks], cost.lockstep), REPLICAS)
        alone = np.repeat(compute + comm, ranks_per_replica)
        in_lockstep = _group_max(alone, cost.lockstep)
        self._advance(ranks, in_lockstep, action)

        self.seconds[LLM if is_llm else ENCODERS] += compute.sum() * ranks_per_replica
        self.seconds[COMMUNICATION] += comm.sum() * ranks_per_replica
        self.seconds[REPLICAS] += (in_lockstep - alone).sum()
        by_group = sum(cost.traffic) @ counts.sum(axis=0)  # [collectives, groups, 2]
        self.traffic += module.groups_in_use @ by_group * ranks_per_replica
        return compute

    def _transfer(self, action: actions.Transfer) -> None:
        grid = self.llm.grid
        this_stage = self.stage_ranks[action.stage]
        next_stage = self.stage_ranks[action.stage + 1]
        in_flight = self._transfers_in_flight[action.stage]
        if len(in_flight) == grid.transfers_ahead(action.stage):
            oldest = in_flight.popleft()
            self._wait(this_stage, oldest, PIPELINE)
            self._wait(next_stage, oldest, PIPELINE)

        microbatches = [microbatch for microbatch in (action.forward, action.backward) if microbatch is not None]
        row_bytes = self.model.blueprint.width_before(self.setup.stages[action.stage].stop) * self.model.device.itemsize
        sizes = [self._packs[microbatch] @ TOKENS * row_bytes for microbatch in microbatches]
        rank_sizes = np.repeat(np.max(sizes, axis=0), grid.slices) / grid.slices  # both directions run at once
        link = action.stage % grid.pp
        posted = np.maximum(self._clocks[this_stage], self._clocks[next_stage])
        start = np.maximum(posted, self._link_free.get(link, 0))
        done = start + self.interconnect.send_seconds(rank_sizes, len(grid.ranks))

        in_flight.append(done)
        self._link_free[link] = done
        if action.forward is not None:
            self._input_ready[actions.Forward(action.stage + 1, action.forward)] = done
        if action.backward is not None:
            self._input_ready[actions.Backward(action.stage, action.backward)] = done
        self._count(ALL_TO_ALL, calls=2 * grid.stage_size, size=np.sum(sizes))

    def _exchange(self, action: actions.ExchangeAction) -> None:
        name = action.encoder
        members = self.topology.exchange_ranks(name)
        ranks = as_index(members)
        self._wait(ranks, self._last_exchange_done.get(name, 0), EXCHANGE)  # only one is in flight at a time
        done = self._clocks[ranks].max()
        if len(members) > 1:
            wave = self._step.waves[name][action.wave]
            most_sent = (wave.counts @ ROWS).max() / self.modules[name].grid.tp
            most_received = wave.most_rows_received / self.llm.grid.slices
            row_bytes = self.model.anatomy.towers[name].tower.projector.outputs * self.model.device.itemsize
            size = max(most_sent, most_received) * row_bytes
            done += self.interconnect.collective_seconds(ALL_TO_ALL, len(members), size)
            self._count(ALL_TO_ALL, calls=len(members), size=wave.rows * row_bytes)
        self._exchange_done[action] = done
        self._last_exchange_done[name] = done

    def _update(self) -> None:
        """The all-reduce that ends a step, and the optimizer."""
        world = self.topology.world
        all_ranks = slice(None)
        llm_ranks = as_index(self.llm.grid.ranks)
        # All ranks wait for the last. Waiting in ever wider circles puts each part of that down to its cause.
        for ranks in self.stage_ranks[: self.llm.grid.pp]:
            self._wait(ranks, self._clocks[ranks].max(), REPLICAS)
        self._wait(llm_ranks, self._clocks[llm_ranks].max(), PIPELINE)
        self._wait(all_ranks, self._clocks.max(), EXCHANGE)

        size = 8 * self.model.anatomy.agreed(world)  # in float64
        if world > 1:
            self._count(SUM, calls=world, size=size * world)
        seconds = np.full(world, STEP_OVERHEAD + self.interconnect.collective_seconds(SUM, world, size))
        for name, module in self.modules.items():
            if name in self._step.plan.learners:
                for pp_rank in range(module.grid.pp):
                    seconds[as_index(module.grid.stage(pp_rank))] += module.update_seconds(pp_rank)
        self.seconds[UPDATE] += seconds.max() * world
        self._advance(all_ranks, np.full(world, seconds.max()), UPDATE)

    def _count(self, kind: str, calls: float, size: float) -> None:
        self.traffic[COLLECTIVES.index(kind)] += calls, size

    def _wait(self, ranks: Ranks, until: Seconds, cause: str) -> None:
        waits = np.maximum(until - self._clocks[ranks], 0)
        total = waits.sum()
        if total:
            self.seconds[cause] += total
            self._advance(ranks, waits, cause)

    def _advance(self, ranks: Ranks, seconds: np.ndarray, what: actions.Action | str) -> None:
        if self._spans is not None:
            rank_numbers = np.arange(self.topology.world)[ranks].tolist()
            starts = self._clocks[ranks].tolist()
            for rank, start, duration in zip(rank_numbers, starts, seconds.tolist(), strict=True):
                if duration > 1e-9:
                    self._spans[rank].append(TimeSpan(what, start, start + duration))
        self._clocks[ranks] += seconds


def _group_max(times: np.ndarray, group_size: int) -> np.ndarray:
    """For each rank, the greatest time in its group of neighbours."""
    if group_size == 1:
        return times
    return np.repeat(times.reshape(-1, group_size).max(axis=1), group_size)

"""A setup's step time and memory: estimated quickly from mean sizes, or predicted by simulating real steps."""

import math
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from motley.hardware.machine import Hardware
from motley.models.flops import ModelFlops
from motley.parallel.setup import Setup
from motley.planner.cost.anatomy import Anatomy
from motley.planner.cost.blocks import Device
from motley.planner.cost.costs import CostModel, StageCost
from motley.planner.cost.links import COLLECTIVES, Interconnect
from motley.planner.cost.loads import (
    ONE,
    ROWS,
    TOKENS,
    Counts,
    items_load,
    pack_counts,
    samples_load,
    sum_into_passes,
    with_long_pairs,
)
from motley.planner.cost.memory import PeakCounts, peak_memory
from motley.planner.cost.passes import ModuleCost, PassKind
from motley.planner.cost.simulator import STEP_OVERHEAD, StepSimulator, StepWork, WaveWork
from motley.planner.cost.workload import Workload
from motley.recipe import Train
from motley.recipe.schema import LLM
from motley.schedule.packs import Packs, microbatches_needed, pack
from motley.schedule.placement import Placement
from motley.schedule.sizes import Sizes
from motley.schedule.timeline import TimeSpan
from motley.schedule.topology import Grid

WAVE_IMBALANCE = 1.25  # a wave's items on the busiest replica over the mean, as assumed before they are placed


@dataclass(frozen=True)
class Prediction:
    setup: Setup
    steps: tuple[float, ...]  # the seconds of each simulated step
    tokens_per_s: float
    utilisation: float  # the model's FLOPs, as a share of the sustained matmul rate of all GPUs
    peaks: np.ndarray  # bytes, by rank
    shares: dict[str, float]  # of all ranks' time, by what it is spent on
    slowest_replica: float  # the busiest LLM replica's compute, over the mean
    traffic: dict[str, tuple[float, float]]  # by collective: a step's calls, and the bytes handed to them, on all ranks
    spans: list[list[TimeSpan]] | None = None  # the first step's timeline, by rank

    @property
    def step_s(self) -> float:
        return sum(self.steps) / len(self.steps)

    @property
    def peak_gib(self) -> float:
        return float(self.peaks.max()) / 2**30

    def fits(self, hardware: Hardware) -> bool:
        return bool(self.peaks.max() <= hardware.usable_bytes)


class Estimate(NamedTuple):
    step_s: float
    peak_bytes: float  # of the fullest rank


class _Microbatches(NamedTuple):
    """How a run's steps divide into microbatches."""

    mean: float  # in a simulated step
    most: int  # in any step
    fullest_pack: float  # in tokens


class _StageSeconds(NamedTuple):
    """A stage's part of an estimate."""

    per_microbatch: float  # forward and backward, in the steady state
    per_step: float  # what the first and last passes take beyond that


class Predictor:
    """Prices setups of one model, for one workload on one kind of hardware."""

    def __init__(self, anatomy: Anatomy, workload: Workload, hardware: Hardware) -> None:
        self.anatomy = anatomy
        self.workload = workload
        self.hardware = hardware
        self.model = CostModel(anatomy, _device(anatomy.assembly.recipe.train, hardware))
        self._packing = anatomy.assembly.packing(1)  # each setup gives it its own `micro_tokens`

        steps = workload.steps
        self.samples = len(steps[0].tokens)  # in a step
        self._flops = sum(map(ModelFlops(anatomy.assembly), steps))
        self._mean_longest_sample = float(np.mean([step.tokens.max() for step in steps]))
        window = anatomy.llm.window
        totals = [samples_load(step.sequence_lengths(), step.supervised, window).sum(axis=0) for step in steps]
        self.mean_step: Counts = np.sum(totals, axis=0) / len(steps)  # of the LLM

        # By encoder:
        self._items: dict[str, list[Counts]] = {}  # of each step
        self._largest_item: dict[str, Counts] = {}
        self.mean_encoder_step: dict[str, Counts] = {}
        for name in anatomy.towers:
            items = [self._item_counts(name, step) for step in steps]
            self._items[name] = items
            self._largest_item[name] = np.concatenate([[ONE], *items]).max(axis=0)
            self.mean_encoder_step[name] = np.sum([counts.sum(axis=0) for counts in items], axis=0) / len(steps)

        # The setups of a search have much in common.
        self._interconnect = cache(partial(Interconnect, hardware))
        self._packs = cache(self._pack_step)
        self._microbatches = cache(self._count_microbatches)
        self._module_costs: dict[tuple[object, ...], ModuleCost] = {}

    def estimate(self, setup: Setup) -> Estimate:
        """A closed formula, as if all packs were alike and all waves too. It is quick enough for a wide search."""
        modules = self._modules(setup)
        grid = setup.topology.llm
        microbatches = self._microbatches(setup.micro_tokens, _packing_grid(grid)).mean
        waves = math.ceil(microbatches / setup.wave)

        on_llm_ranks = self._pipeline_seconds(setup, modules[LLM], microbatches)
        on_encoder_ranks = 0.0
        for name in setup.topology.encoders:
            per_wave, per_step = self._wave_seconds(name, modules[name], waves)
            if not setup.topology.has_own_ranks(name):
                on_llm_ranks += waves * per_wave + per_step
                continue
            on_encoder_ranks = on_encoder_ranks + waves * per_wave + per_step
            if not setup.prefetch[name]:
                # The LLM waits for one wave, and for half of the others that it takes to fill its pipeline.
                exposed_waves = 1.0
                if grid.pp > setup.wave:
                    exposed_waves += min(grid.pp / setup.wave - 1, waves - 1) / 2
                on_llm_ranks += exposed_waves * per_wave + per_step

        peaks = peak_memory(setup, modules, self._peak_counts(setup))
        return Estimate(max(on_llm_ranks, on_encoder_ranks) + STEP_OVERHEAD, float(peaks.max()))

    def predict(self, setup: Setup, trace: bool = False, mid_run: bool = True) -> Prediction:
        """Simulate the workload's steps, with their real packs and items.

        Unless `mid_run`, they are a whole run, which begins with nothing gathered or prefetched.
        """
        world = setup.topology.world
        modules = self._modules(setup)
        steps = [self._step_work(setup, step) for step in range(len(self.workload.steps))]
        spans: list[list[TimeSpan]] | None = [[] for _ in range(world)] if trace else None
        simulator = StepSimulator(setup, modules, self._interconnect(world), mid_run)
        times = list(simulator.run(steps, spans))

        seconds = sum(time.seconds for time in times)
        rank_seconds = seconds * world
        step_traffic = (simulator.traffic / len(steps)).tolist()
        return Prediction(
            setup=setup,
            steps=tuple(time.seconds for time in times),
            tokens_per_s=sum(step.plan.tokens for step in steps) / seconds,
            utilisation=self._flops / (rank_seconds * self.model.device.rate),
            peaks=peak_memory(setup, modules, self._with_real_steps(self._peak_counts(setup), steps)),
            shares={kind: float(spent) / rank_seconds for kind, spent in simulator.seconds.items() if spent},
            slowest_replica=float(np.mean([time.slowest_replica for time in times])),
            traffic={kind: (calls, size) for kind, (calls, size) in zip(COLLECTIVES, step_traffic, strict=True)},
            spans=spans,
        )

    def _modules(self, setup: Setup) -> dict[str, ModuleCost]:
        world = setup.topology.world
        modules = {}
        for name, grid in setup.topology.grids().items():
            stages = setup.stages if name == LLM else (None,)
            recompute = setup.recompute[name]
            offload = setup.offload and name == LLM
            # Hashing thousands of ranks would be slow. The first one and the grid's sizes stand in for them.
            key = (name, world, grid.ranks[0], replace(grid, ranks=()), stages, recompute, offload)
            if key not in self._module_costs:
                interconnect = self._interconnect(world)
                self._module_costs[key] = ModuleCost(name, grid, stages, recompute, offload, self.model, interconnect)
            modules[name] = self._module_costs[key]
        return modules

    def _item_counts(self, encoder: str, sizes: Sizes) -> Counts:
        """[all items, counts], with zeros for the items of other encoders."""
        counts = items_load(self.anatomy.towers[encoder].tower, np.maximum(sizes.item_rows, 1))
        counts[sizes.item_encoder != list(self.anatomy.towers).index(encoder)] = 0
        return counts

    def _count_microbatches(self, micro_tokens: int, grid: Grid) -> _Microbatches:
        step_tokens = self.workload.step_tokens
        microbatches = microbatches_needed(step_tokens, self.samples, micro_tokens, grid)
        microbatches = np.minimum(microbatches, -(-self.samples // grid.dp))  # a sample is never cut
        return _Microbatches(
            mean=float(microbatches[: len(self.workload.steps)].mean()),
            most=int(microbatches.max()),
            fullest_pack=float((step_tokens / microbatches).max() / grid.dp),
        )

    def _peak_counts(self, setup: Setup) -> PeakCounts:
        """The run's fullest packs and waves, if they hold the mean mixture of samples."""
        grid = setup.topology.llm
        microbatches = self._microbatches(setup.micro_tokens, _packing_grid(grid))
        step_tokens = self.mean_step @ TOKENS
        wave_tokens = min(setup.wave, microbatches.most) * microbatches.fullest_pack * grid.dp
        waves = {}
        for name, encoder in setup.topology.encoders.items():
            share_of_step = wave_tokens / step_tokens / encoder.dp
            busiest_replica = WAVE_IMBALANCE * share_of_step * self.mean_encoder_step[name]
            waves[name] = np.maximum(busiest_replica, self._largest_item[name])
        per_token = self.mean_step / step_tokens
        return PeakCounts(
            microbatches=microbatches.most,
            full_pack=microbatches.fullest_pack * per_token + ONE,
            longest_pack=max(microbatches.fullest_pack, self.workload.longest) * per_token + ONE,
            waves=waves,
        )

    def _with_real_steps(self, peak: PeakCounts, steps: list[StepWork]) -> PeakCounts:
        """The peak, with these steps' fullest pack, and their waves scaled up to the run's fullest packs."""
        fullest = max((step.packs @ TOKENS).max() for step in steps) / (self.mean_step @ TOKENS) * self.mean_step + ONE
        waves = dict(self._largest_item)
        for step in steps:
            scale = max(peak.full_pack @ TOKENS / (step.packs @ TOKENS).mean(), 1)
            for name, encoder_waves in step.waves.items():
                for wave in encoder_waves.values():
                    waves[name] = np.maximum(waves[name], scale * wave.counts.max(axis=0))
        return replace(peak, longest_pack=np.maximum(peak.longest_pack, fullest), waves=waves)

    def _pipeline_seconds(self, setup: Setup, llm: ModuleCost, microbatches: float) -> float:
        """The LLM's part of an estimate: 1F1B at the speed of its slowest rank, the bubble, and the update."""
        grid = setup.topology.llm
        mean_pack = llm.with_logit_chunks(with_long_pairs(self.mean_step / (microbatches * grid.dp) + ONE))
        pack_tokens = mean_pack @ TOKENS
        distinct = {stage: _stage_seconds(llm, stage, mean_pack) for stage in set(llm.stages)}
        per_microbatch, per_step = np.array([distinct[stage] for stage in llm.stages]).T  # each is [stages]
        if grid.pp > 1:
            size = pack_tokens * self.anatomy.llm.width * self.model.device.itemsize / grid.slices
            per_microbatch += 2 * self._interconnect(setup.topology.world).send_seconds(size, len(grid.ranks))
        slowest_rank = per_microbatch.reshape(-1, grid.pp).sum(axis=0).max()

        # A sample is never cut. A long one keeps the other replicas waiting, and the pipeline fills at its speed.
        longest = max(self._mean_longest_sample / pack_tokens, 1)  # in mean packs
        steady_state = (microbatches + longest - 1) * slowest_rank
        bubble = (grid.pp - 1) * longest * per_microbatch.mean()
        longest_alone = longest * per_microbatch.sum()
        return max(steady_state + bubble, longest_alone) + (per_step.sum() + llm.update_seconds(0))

    def _wave_seconds(self, name: str, encoder: ModuleCost, waves: int) -> _StageSeconds:
        """An encoder's part of an estimate, with a wave in the place of a microbatch."""
        wave = self.mean_encoder_step[name] / (waves * encoder.grid.dp)
        if encoder.grid.dp > 1:  # an item is never cut either
            wave = np.maximum(wave, self._largest_item[name])
        trains = self.anatomy.towers[name].body.spec.trains
        return _stage_seconds(encoder, encoder.stages[0], np.maximum(wave, ONE), backward=trains)

    def _pack_step(self, step: int, micro_tokens: int, grid: Grid) -> tuple[Packs, Counts]:
        sizes = self.workload.steps[step]
        packs = pack(sizes.tokens, replace(self._packing, micro_tokens=micro_tokens), grid, sizes.supervised)
        return packs, pack_counts(sizes, packs, self.anatomy.llm.window, self._packing.padded)

    def _step_work(self, setup: Setup, step: int) -> StepWork:
        """One of the workload's steps, planned as training would plan it."""
        packs, counts = self._packs(step, setup.micro_tokens, _packing_grid(setup.topology.llm))
        scheduler = setup.scheduler(self.anatomy.assembly, machines=self.hardware.machines(setup.topology.world))
        plan = scheduler.plan(self.workload.steps[step], packs)
        waves = {}
        for name, placements in plan.placements.items():
            items = self._items[name][step]
            blank = self._blank_item(name)
            replicas = setup.topology.encoders[name].dp
            waves[name] = {wave: _wave_work(placed, items, blank, replicas) for wave, placed in placements.items()}
        return StepWork(plan, counts, waves)

    def _blank_item(self, encoder: str) -> Counts:
        """What a replica without items encodes, to keep in step with the others. None of its rows is projected."""
        tower = self.anatomy.towers[encoder].tower
        rows = tower.rows(*tower.encoder.small_size())
        return items_load(tower, np.array([rows]))[0] * (1 - ROWS)


def _device(train: Train, hardware: Hardware) -> Device:
    on_gpu = hardware.device == "cuda"
    in_bf16 = on_gpu if train.precision == "auto" else train.precision != "fp32"
    return Device(hardware, itemsize=2 if in_bf16 else 4, compiled=on_gpu and in_bf16 and train.compile is not False)


def _packing_grid(grid: Grid) -> Grid:
    """One grid that stands for all that get the same packs, as a key for caches."""
    return Grid((), grid.dp, tp=grid.slices, pp=grid.pp, interleave=min(grid.interleave, 2))


def _wave_work(placement: Placement, items: Counts, blank: Counts, replicas: int) -> WaveWork:
    counts = sum_into_passes(items[placement.item], placement.source, replicas)
    counts[counts @ TOKENS == 0] += blank
    rows_by_target = np.bincount(placement.target, placement.rows)
    return WaveWork(counts, rows=placement.rows.sum(), most_rows_received=rows_by_target.max())


def _stage_seconds(module: ModuleCost, stage: StageCost, counts: Counts, backward: bool = True) -> _StageSeconds:
    """A stage's time for microbatches of these counts. Without `backward` it is frozen, and stays gathered."""

    def seconds(kind: PassKind) -> float:
        compute, comm = module.pass_cost(stage, kind).seconds(counts)
        return float(compute + comm)

    reshards = module.reshards
    if not backward:
        return _StageSeconds(seconds(PassKind(backward=False, gathers_layers=reshards)), per_step=0.0)
    steady_forward = PassKind(backward=False, gathers_layers=reshards)
    steady_backward = PassKind(backward=True, gathers_layers=reshards, accumulates=True)
    first_forward = PassKind(backward=False, gathers_outer=True, gathers_layers=True)
    last_backward = PassKind(backward=True, gathers_layers=reshards, last=True)
    steady = seconds(steady_forward) + seconds(steady_backward)
    return _StageSeconds(steady, per_step=seconds(first_forward) + seconds(last_backward) - steady)

"""A setup's step time and memory: roughly from means, or by simulating real steps."""

import math
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np

from motley.planner.cost import loads
from motley.planner.cost.anatomy import Anatomy
from motley.planner.cost.blocks import Device
from motley.planner.cost.clock import TURNAROUND, Clock, Step
from motley.planner.cost.costs import Costs, StageCost
from motley.planner.cost.links import OPERATIONS, Links
from motley.planner.cost.loads import ONE, ROWS, TOKENS, Load
from motley.planner.cost.memory import Fill, peaks
from motley.planner.cost.priced import Occasion, Priced
from motley.planner.cost.workload import Workload
from motley.planner.flops import Flops
from motley.planner.hardware import Hardware
from motley.planner.setup import Setup
from motley.recipe.schema import LLM
from motley.schedule.packs import Pack, microbatches_needed, pack
from motley.schedule.sizes import Sizes
from motley.schedule.timeline import Span
from motley.schedule.topology import Grid

UNEVEN = 1.25  # a wave's items on the busiest replica against the mean, before they are placed


@dataclass(frozen=True)
class Prediction:
    setup: Setup
    steps: tuple[float, ...]  # seconds of each simulated step
    tokens_per_s: float
    utilisation: float  # needed arithmetic, as a share of the sustained matmul rate of all GPUs
    peaks: np.ndarray  # bytes, by rank
    shares: dict[str, float]  # of all ranks' time
    slowest_replica: float  # its computing against the mean's
    traffic: dict[str, tuple[float, float]]  # by collective: a step's calls, and the bytes handed to them, on all ranks
    spans: list[list[Span]] | None = None  # of the first step, by rank

    @property
    def step_s(self) -> float:
        return sum(self.steps) / len(self.steps)

    @property
    def peak_gib(self) -> float:
        return float(self.peaks.max()) / 2**30

    def fits(self, hardware: Hardware) -> bool:
        return bool(self.peaks.max() <= hardware.usable_bytes)


class Predictor:
    def __init__(self, anatomy: Anatomy, workload: Workload, hardware: Hardware) -> None:
        self.anatomy, self.workload, self.hardware = anatomy, workload, hardware
        train, gpu = anatomy.assembly.recipe.train, hardware.device == "cuda"
        narrow = train.precision != "fp32" and (gpu or train.precision != "auto")
        self.costs = Costs(anatomy, Device(hardware, 2 if narrow else 4, gpu and narrow and train.compile is not False))
        self.flops, self.packing = sum(map(Flops(anatomy), workload.steps)), anatomy.assembly.packing(1)
        self.links, self._packs = cache(lambda world: Links(hardware, world)), cache(self._packed)
        self._pack_counts, self._priced = cache(self._counted), dict[tuple[object, ...], Priced]()

        steps, window = workload.steps, anatomy.llm.window
        self.samples, self.long = len(steps[0].tokens), float(np.mean([own.tokens.max() for own in steps]))
        totals = [loads.documents_load(own.tokens, own.supervised, window).sum(axis=0) for own in steps]
        self.step = sum(totals) / len(steps)
        self.items = {name: [self._items(name, own) for own in steps] for name in anatomy.towers}
        self.seen = {name: sum(own.sum(axis=0) for own in items) / len(steps) for name, items in self.items.items()}
        self.largest = {name: np.concatenate([[ONE], *items]).max(axis=0) for name, items in self.items.items()}

    def _items(self, encoder: str, sizes: Sizes) -> Load:
        """[all items, counts], with zeros for those of other encoders."""
        own = sizes.item_encoder == list(self.anatomy.towers).index(encoder)
        return loads.items_load(self.anatomy.towers[encoder].tower, np.maximum(sizes.item_rows, 1)) * own[:, None]

    def _modules(self, setup: Setup) -> dict[str, Priced]:
        modules = {}
        for name, grid in setup.topology.grids().items():
            stages, recompute = setup.stages if name == LLM else (None,), name in setup.recomputed
            key = (name, setup.topology.world, grid.ranks[0], replace(grid, ranks=()), stages, recompute)
            if key not in self._priced:
                self._priced[key] = Priced(name, grid, stages, recompute, self.costs, self.links(setup.topology.world))
            modules[name] = self._priced[key]
        return modules

    def _counted(self, micro_tokens: int, grid: Grid) -> tuple[float, int, float]:
        """Microbatches in a step, as a mean and at most; and the tokens of the fullest pack."""
        totals, dp = self.workload.totals, grid.dp
        counts = microbatches_needed(totals, self.samples, micro_tokens, grid)
        counts = np.minimum(counts, -(-self.samples // dp))
        return float(counts[: len(self.workload.steps)].mean()), int(counts.max()), float((totals / counts).max() / dp)

    def _fill(self, setup: Setup) -> Fill:
        grid, token = setup.topology.llm, self.step / (self.step @ TOKENS)
        _, count, tokens = self._pack_counts(setup.micro_tokens, _for_packing(grid))
        waves = {}
        for name, encoder in setup.topology.encoders.items():
            share = min(setup.wave, count) * tokens * grid.dp / (self.step @ TOKENS) / encoder.dp
            waves[name] = np.maximum(UNEVEN * share * self.seen[name], self.largest[name])
        return Fill(count, tokens * token + ONE, max(tokens, self.workload.longest) * token + ONE, waves)

    def estimate(self, setup: Setup) -> tuple[float, float]:
        """Seconds and bytes, as if all packs were alike and all waves too. It is quick enough for a wide search."""
        modules, topology, grid = self._modules(setup), setup.topology, setup.topology.llm
        count = self._pack_counts(setup.micro_tokens, _for_packing(grid))[0]
        load = self.step / (count * grid.dp)
        load = modules[LLM].with_chunks(loads.with_long_pairs(load + ONE))
        by_stage = {stage: _passes(modules[LLM], stage, load) for stage in set(modules[LLM].stages)}
        each, once = np.array([by_stage[stage] for stage in modules[LLM].stages]).T
        if grid.pp > 1:
            size = load @ TOKENS * self.anatomy.llm.width * self.costs.device.itemsize / grid.slices
            each += 2 * self.links(topology.world).between(size, len(grid.ranks))
        by_rank = each.reshape(-1, grid.pp).sum(axis=0)
        # A sample is never cut. A long one keeps the other replicas waiting, and the pipeline fills at its pace.
        stretch = max(self.long / (load @ TOKENS), 1)
        llm = max((count + stretch - 1) * by_rank.max() + (grid.pp - 1) * stretch * each.mean(), stretch * each.sum())
        llm += once.sum() + self.costs.update_seconds(modules[LLM].trained(0))

        apart, waves = 0.0, math.ceil(count / setup.wave)
        for name, encoder in topology.encoders.items():
            wave = np.maximum(self.seen[name] / (waves * encoder.dp), self.largest[name] * (encoder.dp > 1))
            trains = self.anatomy.towers[name].body.spec.trains
            one, extra = _passes(modules[name], modules[name].stages[0], np.maximum(wave, ONE), trains)
            if topology.has_own_ranks(name):
                filling = min(grid.pp / setup.wave - 1, waves - 1) / 2 * (grid.pp > setup.wave)
                bare = 1 + filling  # waves that the LLM waits for
                apart, llm = apart + waves * one + extra, llm + (bare * one + extra) * (not setup.prefetch[name])
            else:
                llm += waves * one + extra
        return max(llm, apart) + TURNAROUND, float(peaks(setup, modules, self.costs, self._fill(setup)).max())

    def predict(self, setup: Setup, trace: bool = False, running: bool = True) -> Prediction:
        """Unless `running`, the steps are a whole run, which begins with nothing gathered or prefetched."""
        modules, world, fill = self._modules(setup), setup.topology.world, self._fill(setup)
        steps = [self._step(setup, number) for number in range(len(self.workload.steps))]
        spans: list[list[Span]] | None = [[] for _ in range(world)] if trace else None
        clock = Clock(setup, modules, self.links(world), running)
        times, slowest = zip(*clock.run(steps, spans), strict=True)

        waves = dict(self.largest)
        for step, name in product(steps, waves):
            fuller = max(fill.pack @ TOKENS / (step.packs @ TOKENS).mean(), 1)  # than these, the run's fullest packs
            for wave in step.waves[name].values():
                waves[name] = np.maximum(waves[name], fuller * wave.max(axis=0))
        return Prediction(
            setup=setup,
            steps=times,
            tokens_per_s=sum(step.plan.tokens for step in steps) / sum(times),
            utilisation=self.flops / (sum(times) * world * self.costs.device.rate),
            peaks=peaks(setup, modules, self.costs, replace(fill, waves=waves)),
            shares={kind: float(own) / (sum(times) * world) for kind, own in clock.tally.seconds.items() if own},
            slowest_replica=float(np.mean(slowest)),
            traffic=dict(zip(OPERATIONS, map(tuple, (clock.tally.traffic / len(steps)).tolist()), strict=True)),
            spans=spans,
        )

    def _packed(self, step: int, micro_tokens: int, grid: Grid) -> tuple[tuple[tuple[Pack, ...], ...], Load]:
        sizes = self.workload.steps[step]
        packs = pack(sizes.tokens, replace(self.packing, micro_tokens=micro_tokens), grid, sizes.supervised)
        return packs, loads.packs_load(sizes, packs, self.anatomy.llm.window, self.packing.padded)

    def _step(self, setup: Setup, step: int) -> Step:
        packs, load = self._packs(step, setup.micro_tokens, _for_packing(setup.topology.llm))
        found = Step(setup.planner(self.anatomy.assembly).plan(self.workload.steps[step], packs), load, {}, {})
        for name, placements in found.plan.placements.items():
            tower, replicas = self.anatomy.towers[name].tower, setup.topology.encoders[name].dp
            blank = loads.items_load(tower, np.array([tower.rows(*tower.encoder.small_size())]))[0] * (1 - ROWS)
            found.waves[name], found.rows[name] = {}, {}
            for wave, placed in placements.items():
                load = loads.summed(self.items[name][step][placed.item], placed.source, replicas)
                found.waves[name][wave] = load + (load @ TOKENS == 0)[:, None] * blank
                found.rows[name][wave] = np.array([placed.rows.sum(), np.bincount(placed.target, placed.rows).max()])
        return found


def _for_packing(grid: Grid) -> Grid:
    """One grid for all that get the same packs."""
    return Grid((), grid.dp, tp=grid.slices, pp=grid.pp, interleave=min(grid.interleave, 2))


def _passes(module: Priced, stage: StageCost, load: Load, backward: bool = True) -> tuple[float, float]:
    """The seconds of a usual microbatch, forward and backward; and what the step's first and last take beyond that."""
    again = module.reshards

    def both(*occasions: Occasion) -> float:
        return float(sum(sum(module.price(stage, own).seconds(load)) for own in occasions[: 1 + backward]))

    usual = both(Occasion(False, again and backward, again), Occasion(True, False, again, again, False, True))
    ends = both(Occasion(False, backward, again or backward), Occasion(True, False, again, True, True))
    return usual, ends - usual

"""From a batch to what one rank needs of it: its actions, its slices of packs, its media and its routes."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from motley.data.index.reader import Index
from motley.data.problems import BadSample
from motley.engine.feature_cache.store import FeatureStore, look_up
from motley.engine.input.items import Failures, HostItems, Placed, decode_items
from motley.engine.input.packs import HostPack, build_pack
from motley.engine.input.processed import model_inputs
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.tower import Tower
from motley.objectives.cross_entropy import CrossEntropy
from motley.objectives.objective import Objective
from motley.schedule import actions
from motley.schedule.packs import Pack
from motley.schedule.placement import Placement
from motley.schedule.plan import StepScheduler
from motley.schedule.routes import Route, route
from motley.schedule.sizes import Sizes
from motley.schedule.topology import Grid, MeshCoord, share


@dataclass(frozen=True)
class StepInputs:
    drawn: np.ndarray  # its samples' numbers in the index
    left_out: Failures  # those of them that all ranks know to be bad
    samples: np.ndarray  # the others
    actions: tuple[actions.Action, ...]
    learners: frozenset[str]  # the modules that get gradients
    tokens: int  # of the whole step, as the next
    supervised: int
    objective: Objective
    denominator: int  # of the objective
    wave_size: int  # in microbatches
    packs: list[HostPack]  # by microbatch
    items: dict[str, dict[int, HostItems]]  # by encoder and wave
    routes: dict[str, dict[int, Route]]
    failures: Failures  # those of `samples` with an item that this rank could not decode

    @property
    def bad_samples(self) -> int:
        """How many of those drawn are left out. One may have been drawn twice."""
        return len(self.drawn) - len(self.samples)

    def pin_memory(self) -> "StepInputs":
        """So that the media reach the GPU without holding the host up."""
        for waves in self.items.values():
            for items in waves.values():
                _pin(items)
        return self


def _pin(items: HostItems) -> None:
    for name, value in items.arrays.items():
        if isinstance(value, np.ndarray):
            items.arrays[name] = torch.as_tensor(value).pin_memory()
    if items.lookup and items.lookup.found:
        items.lookup.features = torch.as_tensor(items.lookup.features).pin_memory()


@dataclass(frozen=True)
class Collator:
    index: Index
    scheduler: StepScheduler
    towers: dict[str, Tower]
    rank: int
    fewest_items: int = 1  # that an encoder is run on
    stores: dict[str, FeatureStore] = field(default_factory=dict)  # of the encoders that have a cache
    objective: Objective = field(default_factory=CrossEntropy)
    three_axes: bool = False  # whether the LLM's rotary positions have them
    inline_encoder: EncoderBlueprint | None = None

    def __post_init__(self) -> None:
        self.index.load_sizes()  # before data workers are forked, or each would make a copy of its own

    def __call__(self, drawn: np.ndarray, left_out: Failures | None = None) -> StepInputs:
        left_out = left_out or {}
        samples = drawn[~np.isin(drawn, list(left_out))]
        topology = self.scheduler.topology
        sizes = self.index.sizes(samples)
        plan = self.scheduler.plan(sizes)
        failures: Failures = {}
        packs = []
        if coord := topology.llm.coord(self.rank):
            packs = [self._pack(by_replica[coord.replica], samples, topology.llm, coord) for by_replica in plan.packs]
            if self.inline_encoder:
                numbers = [samples[list(by_replica[coord.replica].samples)] for by_replica in plan.packs]
                packs = [self._with_model_inputs(*pair, failures) for pair in zip(packs, numbers, strict=True)]

        items: dict[str, dict[int, HostItems]] = {}
        routes: dict[str, dict[int, Route]] = {}
        for name, waves in plan.placements.items():
            if self.rank in topology.exchange_ranks(name):
                routes[name] = {wave: route(placement, topology, name, self.rank) for wave, placement in waves.items()}
            if coord := topology.encoders[name].coord(self.rank):
                items[name] = {
                    wave: self._decode(name, self._local_items(placement, coord, sizes, samples), failures)
                    for wave, placement in waves.items()
                }
        return StepInputs(
            drawn=drawn,
            left_out=left_out,
            samples=samples,
            actions=actions.project(plan.events, topology, self.rank),
            learners=plan.learners,
            tokens=plan.tokens,
            supervised=plan.supervised,
            objective=self.objective,
            denominator=self.objective.denominator(sizes),
            wave_size=self.scheduler.wave_size,
            packs=packs,
            items=items,
            routes=routes,
            failures=failures,
        )

    def _pack(self, pack: Pack, samples: np.ndarray, grid: Grid, coord: MeshCoord) -> HostPack:
        numbers = samples[list(pack.samples)]
        needs_tokens = coord.pp in (0, grid.pp - 1)
        tokens = map(self.index.tokens_of, numbers) if needs_tokens else ()
        rows = share(pack.tokens, grid.cp, coord.cp)
        sequences = [(number, length) for number in numbers for length in self.index.sequence_lengths(number)]
        lengths = [length for _, length in sequences]
        items = (self.index.items_of(number) for number, _ in sequences) if self.three_axes else None
        built = build_pack(lengths, tokens, pack.filler, slice(rows.start, rows.stop), items)
        needs_values = bool(self.objective.columns or self.objective.needs_reference or self.index.stored)
        has_values = coord.pp == grid.pp - 1 and needs_values
        values = self._values(numbers, built.own_targets) if has_values else {}
        return replace(built, samples=pack.samples, values=values)

    def _values(self, numbers: np.ndarray, own_targets: slice) -> dict[str, np.ndarray]:
        """A pack without samples takes none of the first sample's tokens, which gives its values their shapes."""
        by_sample = [self.index.values_of(number) for number in numbers.tolist() or [0]]
        names = set.intersection(*map(set, by_sample))
        return {name: np.concatenate([values[name] for values in by_sample])[own_targets] for name in names}

    def _with_model_inputs(self, pack: HostPack, numbers: np.ndarray, failures: Failures) -> HostPack:
        """The pack is one sample, or a filler. A sample whose media fail runs without them, so that no rank waits."""
        assert self.inline_encoder is not None
        items = self.index.items_of(numbers.item()) if len(numbers) else []
        try:
            inputs = model_inputs(pack.ids, items, self.inline_encoder)
        except BadSample as bad:
            failures[numbers.item()] = str(bad)
            inputs = model_inputs(np.zeros_like(pack.ids), [], self.inline_encoder)
        # As arrays, since a worker would hand each tensor over in a file of shared memory.
        arrays = {name: value.numpy() if torch.is_tensor(value) else value for name, value in inputs.items()}
        return replace(pack, model_inputs=(arrays,))

    def _local_items(self, placement: Placement, coord: MeshCoord, sizes: Sizes, samples: np.ndarray) -> Placed:
        """The items of one wave that this replica encodes."""
        in_step = placement.item[placement.source == coord.replica]
        owners = sizes.item_sample[in_step]
        within_sample = in_step - np.searchsorted(sizes.item_sample, owners)
        numbers = samples[owners].tolist()
        items_of = {number: self.index.items_of(number) for number in set(numbers)}
        return [(number, items_of[number][place]) for number, place in zip(numbers, within_sample, strict=True)]

    def _decode(self, name: str, placed: Placed, failures: Failures) -> HostItems:
        encoder = self.towers[name].encoder
        if name in self.stores:
            return look_up(placed, encoder, self.stores[name], self.fewest_items, failures)
        items, _ = decode_items(placed, encoder, self.fewest_items, failures)
        return items

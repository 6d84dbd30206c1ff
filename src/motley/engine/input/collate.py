"""From a batch to what one rank needs of it: its actions, its slices of packs, its media and its routes."""

from dataclasses import dataclass, field

import numpy as np
import torch

from motley.data.index.reader import Index
from motley.engine.feature_cache.store import FeatureStore, look_up
from motley.engine.input.items import HostItems, Placed, decode_items
from motley.models.assembly import Tower
from motley.schedule import actions
from motley.schedule.packs import Pack
from motley.schedule.placement import Placement
from motley.schedule.plan import StepScheduler
from motley.schedule.routes import Route, route
from motley.schedule.sizes import Sizes, ragged_range
from motley.schedule.topology import Grid, MeshCoord, share

UNSUPERVISED = -1


@dataclass(frozen=True)
class HostPack:
    """A context rank's part of a pack, as in `PackInputs`. Only the first stage gets ids, and the last targets."""

    lengths: tuple[int, ...]
    real: int  # tokens of the whole pack, less its filler
    positions: np.ndarray
    document_lengths: np.ndarray
    ids: np.ndarray | None
    targets: np.ndarray | None  # [2, supervised]: rows and ids


@dataclass(frozen=True)
class StepInputs:
    samples: np.ndarray  # numbers in the index
    actions: tuple[actions.Action, ...]
    learners: frozenset[str]
    tokens: int
    supervised: int
    wave_size: int
    packs: list[HostPack]  # by microbatch
    items: dict[str, dict[int, HostItems]]  # by encoder and wave
    routes: dict[str, dict[int, Route]]
    failures: dict[int, str]  # samples with an item that this rank could not decode, and why

    def pin_memory(self) -> "StepInputs":
        """So that the media reach the GPU without holding the host up."""
        for batch in (batch for waves in self.items.values() for batch in waves.values()):
            arrays = {name: own for name, own in batch.arrays.items() if isinstance(own, np.ndarray)}
            batch.arrays |= {name: torch.as_tensor(array).pin_memory() for name, array in arrays.items()}
            if batch.lookup and batch.lookup.found:
                batch.lookup.features = torch.as_tensor(batch.lookup.features).pin_memory()
        return self


@dataclass(frozen=True)
class Collator:
    index: Index
    planner: StepScheduler
    towers: dict[str, Tower]
    rank: int
    fewest_items: int = 1  # that an encoder is run on
    stores: dict[str, FeatureStore] = field(default_factory=dict)  # of the encoders that have a cache

    def __call__(self, samples: np.ndarray) -> StepInputs:
        topology, sizes = self.planner.topology, self.index.sizes(samples)
        plan = self.planner.plan(sizes)
        packs = []
        if coord := topology.llm.coord(self.rank):
            packs = [self._pack(replicas[coord.replica], samples, topology.llm, coord) for replicas in plan.packs]

        items, routes, failures = {}, {}, dict[int, str]()
        for name, waves in plan.placements.items():
            if self.rank in topology.exchange_ranks(name):
                routes[name] = {wave: route(placed, topology, name, self.rank) for wave, placed in waves.items()}
            if coord := topology.encoders[name].coord(self.rank):
                mine = {wave: self._placed(placed, coord, sizes, samples) for wave, placed in waves.items()}
                items[name] = {wave: self._decode(name, own, failures) for wave, own in mine.items()}
        own_actions = actions.project(plan.events, topology, self.rank)
        counts = (plan.tokens, plan.supervised, self.planner.wave_size)
        return StepInputs(samples, own_actions, plan.learners, *counts, packs, items, routes, failures)

    def _pack(self, pack: Pack, samples: np.ndarray, grid: Grid, coord: MeshCoord) -> HostPack:
        numbers = samples[list(pack.samples)]
        lengths = np.array([*self.index.tokens[numbers], *[pack.filler] * bool(pack.filler)], dtype=np.int64)
        ids, following = np.zeros(pack.tokens, dtype=np.int64), np.full(pack.tokens, UNSUPERVISED)
        first, last = coord.stage == 0, coord.stage == grid.pp - 1
        start = 0
        for number in numbers if first or last else ():
            own, answers = self.index.tokens_of(number)
            ids[start : start + len(own)] = own
            for begin, end in answers:  # labels shift here, before the pack is cut
                following[start + begin - 1 : start + end - 1] = own[begin:end]
            start += len(own)

        part = share(pack.tokens, grid.cp, coord.cp)
        mine = slice(part.start, part.stop)
        rows = np.flatnonzero(following[mine] != UNSUPERVISED)
        return HostPack(
            lengths=tuple(lengths.tolist()),
            real=pack.tokens - pack.filler,
            positions=ragged_range(lengths)[mine],
            document_lengths=np.repeat(lengths, lengths)[mine],
            ids=ids[mine] if first else None,
            targets=np.stack([rows, following[mine][rows]]) if last else None,
        )

    def _placed(self, placement: Placement, coord: MeshCoord, sizes: Sizes, samples: np.ndarray) -> Placed:
        """This replica's items."""
        chosen = placement.item[placement.source == coord.replica]
        owners = sizes.item_sample[chosen]
        within = chosen - np.searchsorted(sizes.item_sample, owners)
        numbers = samples[owners].tolist()
        items = {number: self.index.items_of(number) for number in set(numbers)}
        return [(number, items[number][at]) for number, at in zip(numbers, within, strict=True)]

    def _decode(self, name: str, placed: Placed, failures: dict[int, str]) -> HostItems:
        encoder = self.towers[name].encoder
        if name in self.stores:
            return look_up(placed, encoder, self.stores[name], self.fewest_items, failures)
        return decode_items(placed, encoder, self.fewest_items, failures)[0]

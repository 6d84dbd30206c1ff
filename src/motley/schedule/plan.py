"""From a batch's sizes to a step's plan. Every rank works out the same plan alone, in integers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from motley.schedule.actions import Action
from motley.schedule.order import Lane, order
from motley.schedule.packs import Pack, Packing, pack
from motley.schedule.placement import Placement, place
from motley.schedule.sizes import Sizes
from motley.schedule.topology import Topology


@dataclass(frozen=True)
class Plan:
    packs: tuple[tuple[Pack, ...], ...]  # [microbatch][LLM replica]
    placements: dict[str, dict[int, Placement]]  # [encoder][wave], where there are items
    events: tuple[Action, ...]
    learners: frozenset[str]  # the modules that get gradients in this step
    tokens: int
    supervised: int


@dataclass(frozen=True)
class StepScheduler:
    """What stays the same from step to step."""

    topology: Topology
    packing: Packing
    wave_size: int  # microbatches
    learners: frozenset[str] = frozenset()  # modules with trained weights; an encoder counts its projector's
    prefetchers: frozenset[str] = frozenset()
    item_parities: Mapping[str, int | None] = field(default_factory=dict)  # as in `Packing`, in an item's rows

    def plan(self, sizes: Sizes, packs: tuple[tuple[Pack, ...], ...] | None = None) -> Plan:
        topology = self.topology
        packs = packs or pack(sizes.tokens, self.packing, topology.llm, sizes.supervised)
        placements = {
            name: place(sizes, packs, self.wave_size, number, grid.dp, self.item_parities.get(name))
            for number, (name, grid) in enumerate(topology.encoders.items())
        }
        idle = {name for name, waves in placements.items() if not waves}
        learners = self.learners - idle if sizes.supervised.any() else frozenset()
        lanes = [
            Lane(name, frozenset(waves), name in learners, topology.has_own_ranks(name), name in self.prefetchers)
            for name, waves in placements.items()
        ]
        events = order(len(packs), topology.llm, self.wave_size, lanes, backward=bool(learners))
        return Plan(packs, placements, events, learners, int(sizes.tokens.sum()), int(sizes.supervised.sum()))

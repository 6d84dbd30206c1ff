"""From a batch's sizes to a step's plan. Every rank works out the same plan alone, in integers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from motley.schedule.actions import Action
from motley.schedule.order import EncoderWork, global_order
from motley.schedule.packs import Packing, Packs, pack
from motley.schedule.placement import Placement, place
from motley.schedule.sizes import Sizes
from motley.schedule.topology import Topology


@dataclass(frozen=True)
class Plan:
    """One step, for all ranks."""

    packs: Packs  # [microbatch][LLM replica]
    placements: dict[str, dict[int, Placement]]  # [encoder][wave], for the waves that have items
    events: tuple[Action, ...]  # in their global order
    learners: frozenset[str]  # the modules that get gradients in this step
    tokens: int
    supervised: int  # the tokens that have a loss


@dataclass(frozen=True)
class StepScheduler:
    """Plans each step of a job. Its fields stay the same from step to step."""

    topology: Topology
    packing: Packing
    wave_size: int  # in microbatches
    learners: frozenset[str] = frozenset()  # the modules with trained weights; an encoder counts its projector's
    prefetchers: frozenset[str] = frozenset()  # the encoders that prefetch
    item_parities: Mapping[str, int | None] = field(default_factory=dict)  # each encoder's `attention_parity`
    inline: frozenset[str] = frozenset()  # the encoders that run within the LLM's passes
    machines: tuple[int, ...] = ()  # a number for each rank's; if empty, all ranks are on one

    def plan(self, sizes: Sizes, packs: Packs | None = None) -> Plan:
        """The plan for one batch. A caller that has packed the batch already may pass its `packs`."""
        packs = packs or pack(sizes.tokens, self.packing, self.topology.llm, sizes.supervised)
        placements = self._placements(sizes, packs)

        without_items = {name for name, waves in placements.items() if not waves}
        if self.inline and len(sizes.item_rows):  # it is the model's only encoder, so the items are its own
            without_items -= self.inline
        learners = self.learners - without_items if sizes.supervised.any() else frozenset()
        encoders = [
            EncoderWork(
                name=name,
                waves=frozenset(waves),
                needs_gradients=name in learners,
                runs_ahead=self.topology.has_own_ranks(name),
                prefetches=name in self.prefetchers,
            )
            for name, waves in placements.items()
        ]
        return Plan(
            packs=packs,
            placements=placements,
            events=global_order(len(packs), self.topology.llm, self.wave_size, encoders, backward=bool(learners)),
            learners=learners,
            tokens=int(sizes.tokens.sum()),
            supervised=int(sizes.supervised.sum()),
        )

    def _placements(self, sizes: Sizes, packs: Packs) -> dict[str, dict[int, Placement]]:
        machines = np.array(self.machines or (0,) * self.topology.world)
        placements: dict[str, dict[int, Placement]] = {}
        for index, (name, grid) in enumerate(self.topology.encoders.items()):
            if name in self.inline:
                placements[name] = {}
                continue
            placements[name] = place(
                sizes,
                packs,
                wave_size=self.wave_size,
                encoder=index,
                grid=grid,
                llm=self.topology.llm,
                machines=machines,
                attention_parity=self.item_parities.get(name),
            )
        return placements

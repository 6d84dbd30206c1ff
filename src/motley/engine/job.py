"""Everything that is settled before any rank starts."""

from dataclasses import dataclass

from motley.data.index import Index
from motley.data.order import Order
from motley.models.assembly import Assembly
from motley.recipe import Recipe
from motley.schedule.plan import Planner
from motley.schedule.topology import Topology


@dataclass(frozen=True)
class Job:
    assembly: Assembly
    topology: Topology
    train: Index | None = None
    eval: Index | None = None

    @property
    def recipe(self) -> Recipe:
        return self.assembly.recipe

    def order(self) -> Order:
        assert self.train is not None
        return Order.of(self.recipe, self.train.tokens, self.train.mixture)

    def planner(self, training: bool) -> Planner:
        settings = self.recipe.train
        learners = frozenset(part.module for part in self.assembly.parts().values() if part.trains and training)
        prefetchers = frozenset(name for name, encoder in self.recipe.encoders.items() if encoder.prefetch and training)
        packing = self.assembly.llm.packing(settings.micro_tokens)
        return Planner(self.topology, packing, settings.wave or self.topology.llm.pp, learners, prefetchers)

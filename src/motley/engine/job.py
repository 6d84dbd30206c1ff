"""Everything that is settled before any rank starts."""

from dataclasses import dataclass
from functools import cached_property

from motley.data.index.reader import Index
from motley.data.order import Order
from motley.models.assembly import Assembly
from motley.models.flops import layer_costs
from motley.models.stack import Stack
from motley.objectives import Objective, objective_of
from motley.parallel.setup import Setup
from motley.recipe import Recipe
from motley.recipe.schema import LLM
from motley.schedule.plan import StepScheduler
from motley.schedule.stages import split_layers
from motley.schedule.topology import Topology


@dataclass(frozen=True)
class Job:
    assembly: Assembly
    topology: Topology
    train: Index | None = None
    eval: Index | None = None
    caching: bool = False  # whether encoders use their caches. A job that measures a layout, or answers, does not

    @property
    def recipe(self) -> Recipe:
        return self.assembly.recipe

    @cached_property
    def objective(self) -> Objective:
        return objective_of(self.recipe.objective)

    @cached_property
    def stages(self) -> tuple[range, ...]:
        """The layers of each pipeline stage."""
        costs = (1,) * self.assembly.llm.depth
        if self.train and self.topology.llm.pp > 1:
            costs = layer_costs(Stack(self.assembly.parts()[LLM]), self.train.tokens, self.train.supervised)
        return split_layers(costs, self.recipe.llm.layout)

    def order(self) -> Order:
        assert self.train is not None
        return Order.of(self.recipe, self.train.tokens, self.train.mixture)

    def steps(self, done: int = 0, drawn: int = 0) -> int:
        """The run's length, once it has `done` so many steps and `drawn` so many samples."""
        if self.recipe.train.steps is not None:
            return self.recipe.train.steps
        return done + sum(1 for _ in self.order().batches(drawn))

    def setup(self) -> Setup:
        return Setup.of(self.recipe, self.topology, self.stages)

    def scheduler(self, training: bool, machines: tuple[int, ...] = ()) -> StepScheduler:
        return self.setup().scheduler(self.assembly, training, machines)

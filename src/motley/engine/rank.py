"""One rank's share of the model, connected to the others and ready to run steps."""

from motley.data.index import Index
from motley.engine.collate import Collator
from motley.engine.crossing import Crossing
from motley.engine.encoding import Encoding
from motley.engine.executor import Executor
from motley.engine.feature_caches import FeatureCaches
from motley.engine.job import Job
from motley.engine.part import Part, Saved
from motley.engine.stage import Stage
from motley.engine.world import World
from motley.parallel.mesh import Mesh, Needs, connect
from motley.recipe.schema import LLM


class Rank:
    def __init__(self, job: Job, world: World, saved: Saved = lambda name: None) -> None:
        self.job, self.world = job, world
        llm, topology, connector = job.assembly.llm, job.topology, world.connector()
        meshes = self._connect()
        crossings = {}
        for name in topology.encoders:
            group = connector.group([topology.exchange_ranks(name)], trades=True)
            if world.rank in topology.exchange_ranks(name):
                crossings[name] = Crossing(group, llm.width, world)

        self.parts: dict[str, Part] = {}  # a rank's further stages have their number in their name
        own_stages: dict[int, Stage] = {}
        for spec in job.assembly.parts().values():
            if (mesh := meshes[spec.module]) and spec.name != LLM:
                self.parts[spec.name] = Part(spec, mesh, world, saved)
            elif mesh:
                for number in mesh.grid.stages_of(mesh.seat):
                    part = Part(spec, mesh, world, saved, layers=job.stages[number])
                    self.parts[f"{LLM} {number}" if own_stages else LLM] = part
                    own_stages[number] = Stage(part, number, llm.width, world)

        parts, encodings = list(self.parts.values()), {}
        self.fewest_items = 2 if world.compiled else 1  # the compiler would build a program of its own for one
        self.caches = FeatureCaches(job, saved, self.fewest_items, world)
        for name, settings in job.recipe.encoders.items():
            if meshes[name]:
                encoder, projector = self.parts[f"{name}.encoder"], self.parts[f"{name}.projector"]
                cache = self.caches.by_encoder.get(name)
                encodings[name] = Encoding(encoder, projector, settings.prefetch, world, cache)
        self.executor = Executor(parts, own_stages, encodings, crossings, world.device, world.note)

    def _connect(self) -> dict[str, Mesh | None]:
        meshes, recipe, connector = {}, self.job.recipe, self.world.connector()
        for name, grid in self.job.topology.grids().items():
            trains, llm = recipe.modules()[name].train != "frozen", self.job.assembly.llm
            if name == LLM:
                needs = Needs(trains, tied=llm.tied(), experts=llm.experts() > 0)
            else:
                needs = Needs(trains, projector=True)
            meshes[name] = connect(grid, connector, needs)
        return meshes

    def collator(self, index: Index, training: bool) -> Collator:
        planner, towers = self.job.planner(training), self.job.assembly.towers
        stores = {name: cache.store for name, cache in self.caches.by_encoder.items()}
        return Collator(index, planner, towers, self.world.rank, self.fewest_items, stores)

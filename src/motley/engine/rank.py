"""One rank's share of the model, connected to the others and ready to run steps."""

from functools import partial

import torch

from motley.data.index.reader import Index
from motley.engine.feature_cache.cache import FeatureCaches
from motley.engine.input.collate import Collator
from motley.engine.job import Job
from motley.engine.model.part import Part, Saved
from motley.engine.runtime.world import World
from motley.engine.step.encoding import Encoding
from motley.engine.step.executor import Executor
from motley.engine.step.pipeline_stage import PipelineStage
from motley.parallel.feature_exchange import FeatureExchange
from motley.parallel.mesh import Mesh, Needs, connect
from motley.recipe.schema import LLM
from motley.schedule.timeline import EXCHANGE


class Rank:
    def __init__(self, job: Job, world: World, saved: Saved | None = None) -> None:
        saved = saved or (lambda name: None)
        self.job, self.world = job, world
        llm, topology, group_factory = job.assembly.llm, job.topology, world.group_factory()
        meshes = self._connect()
        exchanges = {}
        for name in topology.encoders:
            group = group_factory.group([topology.exchange_ranks(name)], for_all_to_all=True)
            if world.rank in topology.exchange_ranks(name):
                exchanges[name] = FeatureExchange(
                    group,
                    torch.empty((0, llm.width), dtype=world.dtype, device=world.device),
                    partial(world.stopwatch.waiting, EXCHANGE),
                )

        self.parts: dict[str, Part] = {}  # a rank's further stages have their number in their name
        own_stages: dict[int, PipelineStage] = {}
        for spec in job.assembly.parts().values():
            if (mesh := meshes[spec.module]) and spec.name != LLM:
                self.parts[spec.name] = Part(spec, mesh, world, saved)
            elif mesh:
                for number in mesh.grid.stages_of(mesh.coord):
                    part = Part(spec, mesh, world, saved, layers=job.stages[number])
                    self.parts[f"{LLM} {number}" if own_stages else LLM] = part
                    own_stages[number] = PipelineStage(part, number, llm.width, world)

        parts, encodings = list(self.parts.values()), {}
        self.fewest_items = 2 if world.compiled else 1  # the compiler would build a program of its own for one
        self.caches = FeatureCaches(job, saved, self.fewest_items, world)
        for name, settings in job.recipe.encoders.items():
            if meshes[name]:
                encoder, projector = self.parts[f"{name}.encoder"], self.parts[f"{name}.projector"]
                cache = self.caches.by_encoder.get(name)
                encodings[name] = Encoding(encoder, projector, settings.prefetch, world, cache)
        self.executor = Executor(parts, own_stages, encodings, exchanges, world.device, world.note)

    def _connect(self) -> dict[str, Mesh | None]:
        meshes, recipe, group_factory = {}, self.job.recipe, self.world.group_factory()
        for name, grid in self.job.topology.grids().items():
            trains, llm = recipe.modules()[name].train != "frozen", self.job.assembly.llm
            if name == LLM:
                needs = Needs(trains, tied=llm.tied(), experts=llm.experts() > 0)
            else:
                needs = Needs(trains, projector=True)
            meshes[name] = connect(grid, group_factory, needs)
        return meshes

    def collator(self, index: Index, training: bool) -> Collator:
        planner, towers = self.job.planner(training), self.job.assembly.towers
        stores = {name: cache.store for name, cache in self.caches.by_encoder.items()}
        return Collator(index, planner, towers, self.world.rank, self.fewest_items, stores)

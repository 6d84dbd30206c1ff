"""One rank's share of the model, connected to the others and ready to run steps."""

from dataclasses import replace
from functools import partial

import torch

from motley.data.index.reader import Index
from motley.engine.feature_cache.cache import FeatureCaches
from motley.engine.input.collate import Collator
from motley.engine.job import Job
from motley.engine.model.loading import Saved
from motley.engine.model.part import Part
from motley.engine.runtime.world import World
from motley.engine.step.encoding import Encoding
from motley.engine.step.executor import Executor
from motley.engine.step.pipeline_stage import PipelineStage
from motley.models.vlms.fallback.networks import FallbackVlm
from motley.objectives.objective import Objective
from motley.parallel.feature_exchange import FeatureExchange
from motley.parallel.mesh import Mesh, Needs, connect
from motley.recipe.schema import LLM
from motley.schedule.timeline import EXCHANGE


class Rank:
    def __init__(self, job: Job, world: World, saved: Saved | None = None) -> None:
        """`saved` gives weights that take the place of the models' own."""
        saved = saved or (lambda name: None)
        self.job = job
        self.world = world
        self.fewest_items = 2 if world.compiled else 1  # the compiler would build a program of its own for one
        meshes = self._connect_modules()
        exchanges = self._connect_exchanges()

        self.parts: dict[str, Part] = {}  # by name; a rank's further pipeline stages have their number in theirs
        for spec in job.assembly.parts().values():
            if spec.name != LLM and spec.module in meshes:
                self.parts[spec.name] = Part(spec, meshes[spec.module], world, saved)
        stages = self._build_stages(meshes[LLM], saved) if LLM in meshes else {}
        if job.assembly.inline_encoder:
            self._lend_tower()
        self.caches = FeatureCaches(job, saved, self.fewest_items, world)
        encodings = {name: self._encoding(name) for name in job.assembly.scheduled_towers() if name in meshes}
        self.executor = Executor(list(self.parts.values()), stages, encodings, exchanges, world.device, world.note)

    def restart(self, job: Job) -> None:
        """Goes on with a job that has leaner memory settings. What an unfinished step has left behind is dropped."""
        self.job = job
        specs = job.assembly.parts()
        for part in self.parts.values():
            part.tune(specs[part.spec.name], self.world.compiled)
        stages = {number: self._stage(stage.part, number) for number, stage in self.executor.stages.items()}
        encodings = {name: self._encoding(name) for name in self.executor.encodings}
        self.executor = replace(self.executor, stages=stages, encodings=encodings, exchanges=self._connect_exchanges())

    def collator(self, index: Index, training: bool, objective: Objective | None = None) -> Collator:
        """For the job's objective, unless another is given."""
        return Collator(
            index=index,
            scheduler=self.job.scheduler(training, self.world.machines),
            towers=self.job.assembly.towers,
            rank=self.world.rank,
            fewest_items=self.fewest_items,
            stores={name: cache.store for name, cache in self.caches.by_encoder.items()},
            objective=objective or self.job.objective,
            three_axes=self.job.assembly.llm.has_three_axes,
            inline_encoder=self.job.assembly.inline_encoder,
        )

    def _connect_modules(self) -> dict[str, Mesh]:
        """Every rank makes every module's groups. Returns the meshes of the modules that this rank is in."""
        llm = self.job.assembly.llm
        meshes = {}
        for name, grid in self.job.topology.grids().items():
            trains = self.job.recipe.modules()[name].train != "frozen"
            if name == LLM:
                needs = Needs(trains, tied=llm.tied(), experts=llm.experts() > 0)
            else:
                needs = Needs(trains, projector=True)
            if mesh := connect(grid, self.world.groups, needs):
                meshes[name] = mesh
        return meshes

    def _connect_exchanges(self) -> dict[str, FeatureExchange]:
        world, topology = self.world, self.job.topology
        exchanges = {}
        for name, tower in self.job.assembly.scheduled_towers().items():
            no_rows = torch.empty((0, tower.projector.outputs), dtype=world.dtype, device=world.device)
            ranks = topology.exchange_ranks(name)
            group = world.groups.group([ranks], for_all_to_all=True)
            if world.rank in ranks:
                exchanges[name] = FeatureExchange(group, no_rows, partial(world.stopwatch.waiting, EXCHANGE))
        return exchanges

    def _build_stages(self, mesh: Mesh, saved: Saved) -> dict[int, PipelineStage]:
        job = self.job
        spec = job.assembly.parts()[LLM]
        stages: dict[int, PipelineStage] = {}
        for number in mesh.grid.stages_of(mesh.coord):
            part = Part(spec, mesh, self.world, saved, layers=job.stages[number])
            self.parts[f"{LLM} {number}" if stages else LLM] = part
            stages[number] = self._stage(part, number)
        return stages

    def _stage(self, part: Part, number: int) -> PipelineStage:
        llm = self.job.assembly.llm
        layers = self.job.stages[number]
        widths = llm.width_before(layers.start), llm.width_before(layers.stop)
        return PipelineStage(part, number, widths, self.world)

    def _lend_tower(self) -> None:
        """An inline tower and its connector run within the LLM's forward pass."""
        llm = self.parts[LLM].network
        assert isinstance(llm, FallbackVlm)
        llm.borrow(part.network for name, part in self.parts.items() if name != LLM)

    def _encoding(self, name: str) -> Encoding:
        encoder = self.parts[f"{name}.encoder"]
        projector = self.parts[f"{name}.projector"]
        prefetch = self.job.recipe.encoders[name].prefetch
        return Encoding(encoder, projector, prefetch, self.world, self.caches.by_encoder.get(name))

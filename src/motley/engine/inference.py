"""A run's last checkpoint, whole in one process, ready to answer."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from motley import plugins
from motley.data.sample import Sample
from motley.engine import run_folder
from motley.engine.checkpoint import model_record
from motley.engine.checkpoint.origins import changed_origins, origins
from motley.engine.checkpoint.resuming import open_run
from motley.engine.checkpoint.stored import check_fit
from motley.engine.input.datasets import sample_builder
from motley.engine.input.items import read_lazily
from motley.engine.input.packs import build_pack
from motley.engine.input.processed import model_inputs
from motley.engine.job import Job
from motley.engine.logging.reporter import Reporter
from motley.engine.rank import Rank
from motley.engine.runtime.world import LaunchInfo, join
from motley.errors import MotleyError
from motley.kernels.documents import to_device
from motley.models.assembly import assemble
from motley.models.llm.inputs import Features, PackInputs
from motley.models.llm.protocol import LanguageModel
from motley.paths import local_path
from motley.recipe.changes import for_one_process
from motley.recipe.schema import LLM
from motley.schedule.topology import arrange

RunLike = str | os.PathLike[str]


class Run:
    """Opening it loads no weights."""

    def __init__(self, run: RunLike, overrides: Iterable[str] = (), reporter: Reporter | None = None) -> None:
        reporter = reporter or Reporter()
        self.folder, self.checkpoint = open_run(local_path("RUN", run).absolute(), reporter)
        # Compiling would take longer than it saves here, and the machine may not be the one that trained.
        overrides = ["train.compile=false", *([] if torch.cuda.is_available() else ["train.device=cpu"]), *overrides]
        recipe = for_one_process(plugins.load_run_recipe(self.folder / run_folder.RECIPE, overrides))
        if recipe.train.precision == "fp8":  # it is for training alone
            recipe = replace(recipe, train=replace(recipe.train, precision="auto"))
        self.assembly = assemble(recipe, model_record.pinned_by(self.folder))
        for module, source in self.assembly.sources().items():
            if source.is_copy and Path(source.name).is_absolute() and Path(source.name).is_dir():
                for edit in model_record.edits(module, source.folder, Path(source.name)):
                    reporter.warn(f"{edit}; the run's copy from its training is used")
        self.builder = sample_builder(self.assembly, str(self.folder / run_folder.TEMPLATE))
        check_fit(self.checkpoint, self.assembly, str(self.folder))
        frozen = self.checkpoint.frozen
        for part, (before, now) in changed_origins(frozen, origins(self.assembly, frozen)).items():
            problem = f"{self.folder}: the weights in {now.source} are not the frozen ones that {part} trained with"
            if (before.source, before.revision) == (now.source, now.revision):
                raise MotleyError(f"{problem}; put those back, or name a copy of them as its model")
            reporter.warn(problem)

    @contextmanager
    def loaded(self) -> Iterator["Model"]:
        recipe = self.assembly.recipe
        with join(recipe.train, LaunchInfo()) as world, torch.no_grad():
            yield Model(Rank(Job(self.assembly, arrange(recipe, 1)), world, self.checkpoint.weights.fill))


class Model:
    """A run's model with its weights."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.device = rank.world.device
        self.llm = cast(LanguageModel, rank.parts[LLM].network)

    def logits(self, sample: Sample) -> Tensor:
        return self.llm.logits(*self._pack([sample]))

    def generate(self, prompts: Sequence[Sample], limit: int, stop: Sequence[int]) -> list[list[int]]:
        return self.llm.generate(*self._pack(prompts), limit, stop)

    def _pack(self, samples: Sequence[Sample]) -> tuple[Tensor, PackInputs]:
        lengths = [len(sample.ids) for sample in samples]
        items = [sample.items for sample in samples] if self.rank.job.assembly.llm.has_three_axes else None
        pack = build_pack(lengths, [(sample.ids, ()) for sample in samples], items=items)
        if encoder := self.rank.job.assembly.inline_encoder:
            inputs = tuple(model_inputs(sample.ids, sample.items, encoder) for sample in samples)
            pack = replace(pack, model_inputs=inputs)
        return to_device(pack.ids, self.device), pack.on_device(self.device, tuple(self._features(samples)))

    def _features(self, samples: Sequence[Sample]) -> Iterator[Features]:
        sample_starts = accumulate((len(sample.ids) for sample in samples), initial=0)
        all_items = [
            (start, item) for sample, start in zip(samples, sample_starts, strict=False) for item in sample.items
        ]
        for number, (name, tower) in enumerate(self.rank.job.assembly.scheduled_towers().items()):
            placed = [(start, item) for start, item in all_items if item.encoder == number]
            if not placed:
                continue
            items = [item for _, item in placed]
            prepared = tower.encoder.prepare(read_lazily(items, tower.encoder))
            grids = [item.patches for item in items]
            rows = self.rank.executor.encodings[name].tower(prepared, grids, self.device)
            positions = np.concatenate([start + item.position + np.arange(item.rows) for start, item in placed])
            yield Features(to_device(positions, self.device), rows)

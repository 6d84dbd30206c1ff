"""A run's checkpoint, or a recipe's model before training: to answer in one process, or to score on several."""

import gc
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from motley import plugins
from motley import recipe as recipes
from motley.data.index import notes
from motley.data.index.reader import Index
from motley.data.sample import Sample
from motley.engine import run_folder
from motley.engine.checkpoint import model_record
from motley.engine.checkpoint.continuation import Continuation
from motley.engine.checkpoint.format import Checkpoint
from motley.engine.checkpoint.origins import changed_origins, origins
from motley.engine.checkpoint.resuming import open_run
from motley.engine.checkpoint.start_from import inherited
from motley.engine.checkpoint.stored import check_fit
from motley.engine.input.datasets import index_data, index_rows, sample_builder
from motley.engine.input.items import read_lazily
from motley.engine.input.packs import build_pack
from motley.engine.input.processed import model_inputs
from motley.engine.job import Job
from motley.engine.logging.reporter import Reporter, Silent
from motley.engine.model.loading import Saved
from motley.engine.model.probe import check_inputs_equal_stock
from motley.engine.rank import Rank
from motley.engine.runtime.world import LaunchInfo, World, join
from motley.errors import MotleyError
from motley.kernels.documents import to_device
from motley.models.assembly import Assembly, assemble, check_keeps_all_parts
from motley.models.llm.inputs import Features, PackInputs
from motley.models.llm.protocol import LanguageModel
from motley.models.llm.sampling import Sampler
from motley.paths import local_path
from motley.recipe import Data, Recipe, RecipeLike
from motley.recipe.changes import for_one_process
from motley.recipe.parse import BadKey, parse
from motley.recipe.schema import LLM, DataSet
from motley.schedule.topology import arrange

RunLike = str | os.PathLike[str]
RECIPE_SUFFIXES = (".yaml", ".yml")


class WeightSources(NamedTuple):
    pretrained: Collection[str]  # the parts that may read from the models' own files
    checkpoint: Checkpoint | None = None
    saved: Saved | None = None  # which reads from that


Weights = Callable[[World], WeightSources]  # all ranks call it


class Run:
    """Opening it loads no weights."""

    def __init__(
        self, run: RunLike, overrides: Iterable[str] = (), reporter: Reporter | None = None, ranks: int = 1
    ) -> None:
        reporter = reporter or Reporter()
        self.folder, self.checkpoint = open_run(local_path("RUN", run).absolute(), reporter)
        self.weights: Weights = partial(_saved_weights, self.checkpoint)
        stored_recipe = plugins.load_run_recipe(self.folder / run_folder.RECIPE, _with_defaults(overrides))
        recipe = _for_inference(stored_recipe, ranks)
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

    def loaded(self) -> AbstractContextManager["Model"]:
        return _loaded(self.assembly, self.weights)


class Untrained:
    """The model that a recipe's training would begin with. It prompts as that training would."""

    def __init__(self, recipe: RecipeLike, overrides: Iterable[str], reporter: Reporter, ranks: int = 1) -> None:
        loaded = recipes.load(recipe, _with_defaults(overrides))
        plugins.load(loaded.plugins)
        run_folder.check_plugins(loaded, "start_from")
        continuation = Continuation.of(loaded)  # a run that is under way keeps its date, revisions and defaults
        self.assembly = assemble(_for_inference(continuation.recipe, ranks), continuation.pinned)
        self.weights: Weights = partial(_first_weights, self.assembly, reporter)
        if continuation.under_way:
            reporter.note(f"This is the model before training; give {loaded.output} for the trained one")
        else:
            check_keeps_all_parts(self.assembly)
        self.assembly.check_adapters()
        self.assembly.check_weights()
        _, self.builder = index_data(self.assembly, {}, reporter)  # the training data may set the template's switch
        if self.assembly.inline_encoder:
            check_inputs_equal_stock(self.assembly, self.builder)

    def loaded(self) -> AbstractContextManager["Model"]:
        return _loaded(self.assembly, self.weights)


def open_model(
    run: RunLike | RecipeLike, overrides: Iterable[str], reporter: Reporter, ranks: int = 1
) -> Run | Untrained:
    """A folder is a run, and a file a recipe."""
    if not isinstance(run, str | os.PathLike):
        return Untrained(run, overrides, reporter, ranks)
    path = local_path("RUN", run)
    is_recipe = path.is_file() or (path.suffix.lower() in RECIPE_SUFFIXES and not path.exists())
    return Untrained(run, overrides, reporter, ranks) if is_recipe else Run(run, overrides, reporter, ranks)


def index_of(data: str | os.PathLike[str], opened: Run | Untrained, reporter: Reporter, as_prompts: bool) -> Index:
    """`data` is a file, folder, glob or hub name, which is read with the recipe's `data` settings."""
    settings = opened.assembly.recipe.data
    prompt = settings.prompt or trained_prompt(settings)
    try:
        entry = parse(DataSet, {"path": os.fspath(data), "prompt": prompt or None}, lambda _: Path.cwd())
    except BadKey as error:
        raise MotleyError(f"--data: {str(error).removeprefix('path: ')}") from None
    index = index_rows(opened.assembly, opened.builder, entry, reporter, as_prompts)
    if prompt is None and index.count(notes.CAPTIONS):
        raise MotleyError("--data: has media without a question, and the run had several; add data.prompt=TEXT")
    return index


def trained_prompt(data: Data) -> str | None:
    """The question that captions and transcripts were trained with, or None if the data sets have different ones."""
    prompts = {entry.prompt or data.prompt or "" for entry in data.train}
    return prompts.pop() if len(prompts) == 1 else None


def before_training(assembly: Assembly, reporter: Reporter) -> AbstractContextManager["Model"]:
    """The model with the weights of step 0: those of its files, of its seed, and of `start_from`."""
    return _loaded(assembly, partial(_first_weights, assembly, reporter))


def _first_weights(assembly: Assembly, reporter: Reporter, world: World) -> WeightSources:
    if not assembly.recipe.start_from:
        return WeightSources(assembly.parts())
    start = inherited(assembly, world, reporter if world.rank == 0 else Silent())
    return WeightSources(assembly.parts(), start.checkpoint, start.weights)


def _saved_weights(checkpoint: Checkpoint, _world: World) -> WeightSources:
    return WeightSources(checkpoint.frozen, checkpoint, checkpoint.weights.fill)


@contextmanager
def _loaded(assembly: Assembly, weights: Weights) -> Iterator["Model"]:
    gc.collect()  # a model that was loaded before this one may still hold the device's memory
    with join(assembly.recipe.train, LaunchInfo()) as world, torch.no_grad():
        sources = weights(world)
        yield Model(Rank(Job(assembly, arrange(assembly.recipe, 1)), world, sources.saved), sources)


def _with_defaults(overrides: Iterable[str]) -> list[str]:
    """Compiling would take longer than it saves here, and the machine may not be the one that trains."""
    return ["train.compile=false", *([] if torch.cuda.is_available() else ["train.device=cpu"]), *overrides]


def _for_inference(recipe: Recipe, ranks: int) -> Recipe:
    """Several ranks keep the recipe's layout. Where that is left to the planner, they are replicas."""
    if ranks == 1 or recipe.open_keys:
        recipe = for_one_process(recipe)
    if recipe.train.precision == "fp8":  # it is for training alone
        return replace(recipe, train=replace(recipe.train, precision="auto"))
    return recipe


class Model:
    """A run's model with its weights."""

    def __init__(self, rank: Rank, sources: WeightSources | None = None) -> None:
        self.rank = rank
        self.sources = sources
        self.device = rank.world.device
        self.llm = cast(LanguageModel, rank.parts[LLM].network)

    def logits(self, sample: Sample) -> Tensor:
        return self.llm.logits(*self._pack([sample]))

    def generate(
        self, prompts: Sequence[Sample], limit: int, stop: Sequence[int], sampler: Sampler | None = None
    ) -> list[list[int]]:
        ids, pack = self._pack(prompts)
        return self.llm.generate(ids, pack, limit, stop, sampler)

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

"""From a recipe without data to an engine's job."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from motley import plugins
from motley import recipe as recipes
from motley.data.sample_builder import SampleBuilder
from motley.engine import run_folder
from motley.engine.checkpoint.continuation import Continuation
from motley.engine.input.datasets import sample_builder
from motley.engine.job import Job
from motley.engine.logging.reporter import Reporter
from motley.engine.model.probe import check_inputs_equal_stock
from motley.engine.prepare import check_weights_and_warn, checked_assembly
from motley.errors import MotleyError
from motley.paths import local_path
from motley.recipe import Data, Recipe, RecipeLike, Train
from motley.recipe.files import as_plain
from motley.recipe.schema import key_of
from motley.recipe.yaml_text import read_mapping
from motley.schedule.topology import arrange

NO_DATA = os.devnull  # every recipe has a `data.train`, and this is an engine's
# The keys of what is left to the caller: choosing samples, forming batches and evaluating.
CALLERS_DATA = ("eval", "encoding", "max_length", "too_long", "shuffle", "on_bad_sample", "max_bad_share")
CALLERS_TRAIN = ("epochs", "batch_size", "batch_tokens", "eval_every", "patience", "trace_steps")


def load_recipe(recipe: RecipeLike, overrides: Iterable[str]) -> tuple[Recipe, list[str]]:
    """The recipe, with its plugins imported; and warnings about its settings that an engine has no use for."""
    overrides = list(overrides)
    loaded = recipes.load(recipe, [*overrides, f"data.train={NO_DATA}"])
    if loaded.open_keys:
        raise MotleyError("layout: auto plans from data.train, which an engine lacks; give a layout, or leave it out")
    plugins.load(loaded.plugins)
    run_folder.check_plugins(loaded, "output")
    run_folder.check_plugins(loaded, "start_from")

    idle = ["data.train"] if _names_data(recipe, overrides) else []
    idle += _callers_keys(loaded)
    warnings = [f"{key} has no effect: an engine trains on the samples that it is handed" for key in idle]
    schedule = schedule_of(loaded.train)
    for name in ("warmup", "decay", "decay_to"):
        if getattr(loaded.train, name) not in (getattr(Train(), name), getattr(schedule, name)):
            warnings.append(f"train.{name} has no effect: without train.steps, the run has no known length")
    return loaded, warnings


def schedule_of(settings: Train) -> Train:
    """Without `train.steps` the learning rate stays at its peak, after any warm-up of a whole number of steps."""
    if settings.steps is not None:
        return settings
    return replace(settings, decay="constant", decay_to=0.0, warmup=settings.warmup if settings.warmup >= 1 else 0.0)


def _names_data(recipe: RecipeLike, overrides: list[str]) -> bool:
    if isinstance(recipe, Recipe):
        recipe = as_plain(recipe)
    elif not isinstance(recipe, Mapping):
        recipe = read_mapping(local_path("RECIPE", recipe), "recipe", "`motley init` writes one")
    named = (recipe.get("data") or {}).get("train")
    is_overridden = any(override.startswith("data.train") for override in overrides)
    return is_overridden or bool(named and NO_DATA not in str(named))


def _callers_keys(recipe: Recipe) -> Iterator[str]:
    usual_data = Data(train=recipe.data.train)
    yield from (f"data.{name}" for name in CALLERS_DATA if getattr(recipe.data, name) != getattr(usual_data, name))
    yield from (f"train.{name}" for name in CALLERS_TRAIN if getattr(recipe.train, name) != getattr(Train(), name))
    for module, encoder in recipe.encoders.items():
        yield from (f"{key_of(module)}.{name}" for name in ("prefetch", "cache") if getattr(encoder, name))


def job_without_data(continuation: Continuation, ranks: int, reporter: Reporter) -> tuple[Job, SampleBuilder]:
    """Every mistake that can be found without loading weights is found here."""
    assembly = checked_assembly(continuation.recipe, ranks, continuation.pinned, continuation.under_way)
    builder = sample_builder(assembly, assembly.recipe.data.chat_template)
    if assembly.inline_encoder:
        check_inputs_equal_stock(assembly, builder)
    check_weights_and_warn(assembly, continuation.recipe, reporter)
    return Job(assembly, arrange(assembly.recipe, ranks)), builder

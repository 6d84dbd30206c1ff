"""From a recipe to a job. Every mistake that can be found without loading weights is found here."""

from textwrap import indent

from motley.data.conversation import NOUNS
from motley.data.index.reader import Index
from motley.data.teacher import Teacher
from motley.data.text.chat import Chat
from motley.engine.input.datasets import data_files, index_data, sample_builder
from motley.engine.job import Job
from motley.engine.logging.reporter import Reporter
from motley.engine.model.probe import check_inputs_equal_stock
from motley.engine.runtime.world import device_type
from motley.hardware.machine import Hardware, local_hardware
from motley.models.assembly import Assembly, Pinned, assemble, check_keeps_all_parts, check_takes_pairs, check_trains
from motley.models.encoders.frames import FrameSampling
from motley.objectives import objective_of
from motley.parallel.sharding import check_layouts
from motley.recipe import Recipe
from motley.recipe.files import as_lines
from motley.recipe.objectives import Distill
from motley.recipe.rules import idle_settings
from motley.schedule.media_layout import VIDEO
from motley.schedule.topology import arrange


def prepare(
    recipe: Recipe, ranks: int, reporter: Reporter, pinned: Pinned | None = None, under_way: bool = False
) -> tuple[Job, Chat]:
    """A run that is `under_way` has been accepted before."""
    files = data_files(recipe)
    assembly = checked_assembly(recipe, ranks, pinned, under_way)
    needs_hardware = recipe.open_keys or recipe.train.hardware
    hardware = local_hardware(recipe.train, device_type(recipe.train, 1)) if needs_hardware else None
    if objective_of(recipe.objective).pairs:
        check_takes_pairs(assembly)
    if assembly.inline_encoder:
        check_inputs_equal_stock(assembly, sample_builder(assembly, recipe.data.chat_template))
    indexes, builder = index_data(assembly, files, reporter)
    if isinstance(recipe.objective, Distill):
        teacher = Teacher(recipe.objective.scores, builder.chat, assembly.llm.vocabulary)
        indexes = {split: teacher.attached_to(index) for split, index in indexes.items()}
    if hardware and recipe.open_keys:
        assembly = _with_planned_layout(assembly, indexes["train"], hardware, ranks, reporter)
    check_weights_and_warn(assembly, recipe, reporter)
    for name, tower in assembly.towers.items():
        if not any(map(indexes["train"].count, tower.encoder.kinds())):
            reporter.warn(f"encoders.{name} has no effect: data.train holds no {NOUNS[tower.encoder.modality]}")
        elif tower.encoder.frame_sampling != FrameSampling() and not indexes["train"].count(VIDEO):
            reporter.warn(f"encoders.{name}.fps and max_frames have no effect: data.train holds no video")
    if not builder.chat.has_template:
        reporter.warn(
            f"{recipe.llm.model} has no chat template, so a plain one is used; data.chat_template sets another"
        )
    job = Job(assembly, arrange(assembly.recipe, ranks), indexes["train"], indexes.get("eval"), caching=True)
    return job, builder.chat


def checked_assembly(recipe: Recipe, ranks: int, pinned: Pinned | None, under_way: bool) -> Assembly:
    """The recipe's models, after the checks that need neither data nor weights."""
    assembly = assemble(recipe, pinned)
    if not under_way:
        check_keeps_all_parts(assembly)
    if not recipe.open_keys:
        check_layouts(assembly, arrange(assembly.recipe, ranks))
    check_trains(assembly)
    return assembly


def check_weights_and_warn(assembly: Assembly, recipe: Recipe, reporter: Reporter) -> None:
    """The last checks before a job, and the warnings about its models and about settings that have no effect."""
    assembly.check_adapters()
    assembly.check_weights()
    for warning in (*assembly.warnings, *idle_settings(recipe)):
        reporter.warn(warning)


def _with_planned_layout(
    assembly: Assembly, index: Index, hardware: Hardware, ranks: int, reporter: Reporter
) -> Assembly:
    from motley.engine.auto_layout import Planning  # training needs the planner for nothing else

    planning = Planning(assembly, index, hardware)
    best = planning.best(ranks, 1)[0]  # the best of each other placement follows it
    figures = f"{best.step_s:.3g} s a step and {best.peak_gib:.3g} GiB"
    reporter.note(f"layout: auto chose this for {ranks} × {hardware.name}, predicting {figures}:")
    reporter.note(indent(as_lines(best.setup.settings()), "  "))
    return planning.job(best.setup).assembly

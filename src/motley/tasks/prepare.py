"""From a recipe to a job. Every mistake that can be found without loading weights is found here."""

from motley.data.chat import Chat
from motley.data.conversation import NOUNS
from motley.engine.job import Job
from motley.engine.report import Reporter
from motley.errors import MotleyError
from motley.models.assembly import assemble
from motley.parallel.sharding import check_layouts
from motley.recipe import Recipe
from motley.recipe.rules import idle_settings
from motley.schedule.topology import arrange
from motley.tasks.datasets import build_indexes, data_files, sampler_of


def prepare(recipe: Recipe, ranks: int, reporter: Reporter) -> tuple[Job, Chat]:
    files = data_files(recipe)
    assembly = assemble(recipe)
    topology = arrange(assembly.recipe, ranks)
    check_layouts(assembly, topology)
    if not any(part.trains for part in assembly.parts().values()):
        raise MotleyError("llm.train: every module is frozen, so there is nothing to train; set one to lora or full")
    sampler = sampler_of(assembly, recipe.data.chat_template)
    indexes = build_indexes(assembly, sampler, files, reporter)
    assembly.check_weights()
    for warning in (*assembly.warnings, *idle_settings(recipe)):
        reporter.warn(warning)
    for name, tower in assembly.towers.items():
        if not indexes["train"].count(kind := tower.encoder.modality):
            reporter.warn(f"encoders.{name} has no effect: data.train holds no {NOUNS[kind]}")
    if not sampler.chat.has_template:
        reporter.warn(
            f"{recipe.llm.model} has no chat template, so a plain one is used; data.chat_template sets another"
        )
    return Job(assembly, topology, indexes["train"], indexes.get("eval")), sampler.chat

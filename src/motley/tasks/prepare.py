"""From a recipe to a job. Every mistake that can be found without loading weights is found here."""

from collections.abc import Sequence
from pathlib import Path

from motley.data.chat import Chat
from motley.data.index import Index
from motley.data.indexing import IndexedFile, Indexer
from motley.data.rows import find_files
from motley.data.sample import Sampler
from motley.engine.job import Job
from motley.engine.report import Reporter
from motley.errors import MotleyError, counted
from motley.models.assembly import Assembly, assemble
from motley.parallel.sharding import check_layouts
from motley.recipe import Recipe
from motley.recipe.rules import idle_settings
from motley.schedule.topology import arrange

LISTED = 5  # skipped samples that are named, of each file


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
    if not sampler.chat.has_template:
        reporter.warn(
            f"{recipe.llm.model} has no chat template, so a plain one is used; data.chat_template sets another"
        )
    return Job(assembly, topology, indexes["train"], indexes.get("eval")), sampler.chat


def data_files(recipe: Recipe, splits: Sequence[str] = ("train", "eval")) -> dict[str, list[Path]]:
    sets = {split: getattr(recipe.data, split) for split in splits}
    if recipe.data.media_root and not Path(recipe.data.media_root).is_dir():
        raise MotleyError(f"data.media_root: there is no folder {recipe.data.media_root}")
    return {split: find_files(f"data.{split}", (s.path for s in entries)) for split, entries in sets.items() if entries}


def sampler_of(assembly: Assembly, template_file: str | None) -> Sampler:
    chat = Chat(assembly.llm.source.folder, assembly.llm.source.name, template_file)
    return Sampler(chat, tuple(tower.rows for tower in assembly.towers.values()), assembly.llm.vocabulary)


def build_indexes(
    assembly: Assembly, sampler: Sampler, files: dict[str, list[Path]], reporter: Reporter
) -> dict[str, Index]:
    indexer, indexes = Indexer(sampler, assembly.recipe.data), {}
    for split, paths in files.items():
        indexes[split] = index = Index([indexer.index(path) for path in paths])
        for file in index.files:
            _report_findings(file, reporter)
        if not len(index):
            raise MotleyError(f"data.{split}: no usable sample in {', '.join(map(str, paths[:LISTED]))}")
    for split, index in indexes.items():
        images = index.item_count // max(len(assembly.towers), 1)
        reporter.note(
            f"data.{split}: {counted(len(index), 'sample')}, {counted(images, 'image')}, "
            f"{counted(int(index.tokens.sum()), 'token')} ({int(index.supervised.sum()):,} supervised)"
        )
    return indexes


def _report_findings(file: IndexedFile, reporter: Reporter) -> None:
    findings = file.findings
    if findings.truncated:
        reporter.warn(f"{file.source}: {counted(findings.truncated, 'sample')} truncated to data.max_length")
    if findings.spelled_placeholder:
        count = counted(findings.spelled_placeholder, "sample")
        reporter.warn(f"{file.source}: <image> is kept as text in {count} without an image")
    if findings.skipped:
        reasons = ", ".join(f"{count:,} × {reason}" for reason, count in findings.reasons().items())
        lines = [f"  line {line}: {message}" for line, _, message in findings.skipped[:LISTED]]
        lines += [f"  all are listed in {file.table.with_suffix('.json')}"] * (len(findings.skipped) > LISTED)
        reporter.warn("\n".join([f"{file.source}: skipped {reasons}", *lines]))

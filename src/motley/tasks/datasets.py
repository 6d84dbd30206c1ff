"""From a recipe's `data` to indexes, with what was found in them told to the user."""

from collections.abc import Sequence
from pathlib import Path

from motley.data.chat import Chat
from motley.data.conversation import AUDIO, NOUNS, PLACEHOLDERS
from motley.data.files import find_files
from motley.data.index import Index
from motley.data.indexing import IndexedFile, Indexer, cache_folder
from motley.data.records import CAPTIONS, COLUMN, EMPTY, TRUNCATED, UNREAD, WIDE, Source
from motley.data.sample import Sampler, Sense
from motley.data.shapes import Shapes
from motley.engine.report import Reporter
from motley.errors import MotleyError, counted
from motley.models.assembly import Assembly
from motley.recipe import Data, Recipe
from motley.recipe.columns import column_name
from motley.recipe.schema import DataSet

LISTED = 5  # skipped samples that are named, of each file; and files that are, of each data set
Files = dict[str, list[tuple[DataSet, list[Source]]]]  # by split


def data_files(recipe: Recipe, splits: Sequence[str] = ("train", "eval")) -> Files:
    sets = {split: [entry for entry in getattr(recipe.data, split) if entry.weight != 0] for split in splits}
    return {
        split: [(entry, _sources(f"data.{split}", entry, recipe.data)) for entry in entries]
        for split, entries in sets.items()
        if entries
    }


def _sources(key: str, entry: DataSet, data: Data) -> list[Source]:
    if (root := entry.media_root or data.media_root) and not Path(root).is_dir():
        raise MotleyError(f"{key if entry.media_root else 'data'}.media_root: there is no folder {root}")
    shapes = Shapes(data.columns if entry.columns is None else entry.columns, entry.prompt or data.prompt)
    return [Source(file, shapes, Path(root or file.parent)) for file in find_files(key, entry)]


def sampler_of(assembly: Assembly, template_file: str | None) -> Sampler:
    senses, data, source = [], assembly.recipe.data, assembly.llm.source
    for name, tower in assembly.towers.items():
        own = assembly.recipe.encoders[name]
        sizing = repr((own.image_size, own.min_tokens, own.max_tokens, own.window, tower.projector.merge))
        senses.append(Sense(tower.encoder.modality, tower.rows, sizing))
    chat = Chat(source.folder, source.name, template_file, hears=any(sense.kind == AUDIO for sense in senses))
    downloads = cache_folder(data) / "downloads" if data.allow_downloads else None
    return Sampler(chat, tuple(senses), assembly.llm.vocabulary, downloads)


def build_indexes(assembly: Assembly, sampler: Sampler, files: Files, reporter: Reporter) -> dict[str, Index]:
    indexer, indexes = Indexer(sampler, assembly.recipe.data, assembly.recipe.train.timeout), {}
    for split, sets in files.items():
        try:
            indexed = indexer.index([source for _, sources in sets for source in sources], reporter.indexing)
        finally:
            reporter.finish()
        mixture = [(len(sources), entry.weight) for entry, sources in sets if entry.weight and len(sets) > 1]
        indexes[split] = index = Index(indexed, mixture)
        each = iter(indexed)
        for entry, sources in sets:
            _report(entry, sources[0].shapes, [next(each) for _ in sources], reporter)
        empty = [entry for (entry, _), (size, _) in zip(sets, index.mixture, strict=False) if not size]
        if empty or not len(index):
            paths = ", ".join(entry.path for entry in empty or [entry for entry, _ in sets])
            raise MotleyError(f"data.{split}: no usable sample in {paths}")
    for split, index in indexes.items():
        kinds = dict.fromkeys(sense.kind for sense in sampler.senses)
        counts = [counted(len(index), "sample"), *(counted(index.count(kind), NOUNS[kind]) for kind in kinds)]
        tokens = f"{counted(int(index.tokens.sum()), 'token')} ({int(index.supervised.sum()):,} supervised)"
        reporter.note(f"data.{split}: {', '.join(counts)}, {tokens}")
    return indexes


def _report(entry: DataSet, shapes: Shapes, files: list[IndexedFile], reporter: Reporter) -> None:
    def count(what: str) -> int:
        return sum(file.findings.count(what) for file in files)

    name = files[0].source if len(files) == 1 else entry.path
    if count(TRUNCATED):
        reporter.warn(f"{name}: {counted(count(TRUNCATED), 'sample')} truncated to data.max_length")
    for kind, mark in PLACEHOLDERS.items():
        if count(mark):
            reporter.warn(f"{name}: {mark} is kept as text in {counted(count(mark), 'sample')} with no {NOUNS[kind]}")
    if count(WIDE):
        samples = counted(count(WIDE), "sample")
        reporter.warn(f"{name}: images of floats or 32-bit integers are each scaled to their own range, in {samples}")
    if count(EMPTY):
        reporter.warn(f"{name}: the text is empty in {counted(count(EMPTY), 'sample')}, so only the end mark is learnt")
    if shapes.prompt and not count(CAPTIONS):
        reporter.warn(f"{name}: `prompt` has no effect, since no row has only media and their text")
    for column in filter(None, shapes.columns.values()):
        if not count(COLUMN + column_name(column)):
            reporter.warn(f"{name}: `columns` names {column}, which no row has")
    for note in sorted({note for file in files for note in file.findings.counts if note.startswith(UNREAD)})[:LISTED]:
        column = note.removeprefix(UNREAD)
        reporter.warn(
            f"{name}: the column {column} seems to hold media, but is not read. "
            f"If it should be, set data.columns to {{image: {column}}} or {{audio: {column}}}"
        )
    faulty = [file for file in files if file.findings.skipped]
    for file in faulty[:LISTED]:
        reasons = ", ".join(f"{count:,} × {reason}" for reason, count in file.findings.reasons().items())
        lines = [f"  {place}: {message}" for place, _, message in file.findings.skipped[:LISTED]]
        lines += [f"  all are listed in {file.table.with_suffix('.json')}"] * (len(file.findings.skipped) > LISTED)
        reporter.warn("\n".join([f"{file.source}: skipped {reasons}", *lines]))
    if others := sum(len(file.findings.skipped) for file in faulty[LISTED:]):
        reporter.warn(f"{name}: skipped {counted(others, 'more sample')} in {counted(len(faulty) - LISTED, 'file')}")

"""From a recipe's `data` to indexes, with what was found in them told to the user."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from motley.data.conversation import NOUNS, PLACEHOLDERS
from motley.data.index import notes
from motley.data.index.indexer import IndexedFile, Indexer, cache_folder
from motley.data.index.reader import Index
from motley.data.index.records import Recorder, RowSource, ThoughtFound
from motley.data.rows.schema import RowSchema
from motley.data.sample import EncoderInfo, SampleBuilder
from motley.data.sources.files import find_files
from motley.data.text.chat import Chat, ChatSettings
from motley.engine.input.summary import Omissions
from motley.engine.logging.reporter import Reporter, Silent
from motley.errors import MotleyError, counted
from motley.models.assembly import Assembly
from motley.recipe import Data, Recipe
from motley.recipe.schema import DEFAULT_TEXT_LENGTH, DataSet

LISTED = 5  # skipped samples that are named, of each file; and files that are, of each data set
WARNINGS = {
    notes.TRUNCATED: "{samples} truncated to data.max_length",
    notes.WIDE: "images of floats or 32-bit integers are each scaled to their own range, in {samples}",
    notes.EMPTY: "the text is empty in {samples}, so only the end mark is learnt",
    notes.QUESTIONS_TO_LEARN: "a mask asks to learn a turn that is no answer in {samples}, but only answers are learnt",
    notes.HIDDEN_TOOLS: "{template} renders calls, but leaves out the `tools` of {samples}",
    notes.SWITCHED_OFF_THOUGHTS: "thinking is switched off in {template}, so the thought is left out of {samples}",
}
Files = dict[str, list[tuple[DataSet, list[RowSource]]]]  # by split


def data_files(recipe: Recipe, splits: Sequence[str] = ("train", "eval")) -> Files:
    sets = {split: [entry for entry in getattr(recipe.data, split) if entry.weight != 0] for split in splits}
    return {
        split: [(entry, _sources(f"data.{split}", entry, recipe.data)) for entry in entries]
        for split, entries in sets.items()
        if entries
    }


def _sources(key: str, entry: DataSet, data: Data) -> list[RowSource]:
    if (root := entry.media_root or data.media_root) and not Path(root).is_dir():
        raise MotleyError(f"{key if entry.media_root else 'data'}.media_root: there is no folder {root}")
    columns = data.columns if entry.columns is None else entry.columns
    schema = RowSchema(columns, entry.prompt or data.prompt, data.ignore if entry.ignore is None else entry.ignore)
    return [
        RowSource(file, schema, Path(root or (file if file.is_dir() else file.parent)), entry.encoding or data.encoding)
        for file in find_files(key, entry)
    ]


def sample_builder(assembly: Assembly, template_file: str | None) -> SampleBuilder:
    encoders, data, source = [], assembly.recipe.data, assembly.llm.source
    for name, tower in assembly.towers.items():
        own = assembly.recipe.encoders[name]
        sizing = repr((own.image_size, own.min_tokens, own.max_tokens, own.window, tower.projector.merge))
        encoders.append(EncoderInfo(tower.encoder.modality, tower.rows, sizing))
    settings = ChatSettings(
        template_file,
        data.template_args,
        assembly.pinned.day,
        media=tuple(dict.fromkeys(encoder.kind for encoder in encoders)),
        spellings_are_tokens=data.special_tokens == "tokens",
    )
    downloads = cache_folder(data) / "downloads" if data.allow_downloads else None
    return SampleBuilder(
        Chat(source.folder, source.name, settings), tuple(encoders), assembly.llm.vocabulary, downloads
    )


def index_data(
    assembly: Assembly, files: Files, reporter: Reporter, summarised: bool = False
) -> tuple[dict[str, Index], SampleBuilder]:
    """The indexes by split, and how their samples are made. `summarised` if the caller shows a summary of its own.

    A template's switch for thinking is on if any training sample has a thought. It is tried off first, since most data
    has none, and data that has thoughts mostly shows one at once.
    """
    builder = sample_builder(assembly, assembly.recipe.data.chat_template)
    for name in builder.chat.idle_args:
        reporter.warn(f"data.template_args.{name} has no effect: {builder.chat.template_name} has no such switch")
    indexes: dict[str, Index] = {}
    if switch := builder.chat.open_switch:
        training = {"train": files.get("train") or data_files(assembly.recipe, ["train"])["train"]}
        without = replace(builder, chat=builder.chat.with_thinking(False))
        try:
            quiet = reporter if "train" in files else Silent()
            indexes = build_indexes(assembly, without, training, quiet, summarised, assumes_no_thoughts=True)
            builder = without
            reporter.note(f"No training sample has a thought, so the template's {switch} is off")
        except ThoughtFound:
            builder = replace(builder, chat=builder.chat.with_thinking(True))
    others = {split: sets for split, sets in files.items() if split not in indexes}
    return indexes | build_indexes(assembly, builder, others, reporter, summarised), builder


def build_indexes(
    assembly: Assembly,
    builder: SampleBuilder,
    files: Files,
    reporter: Reporter,
    summarised: bool = False,
    assumes_no_thoughts: bool = False,
) -> dict[str, Index]:
    llm, recipe, indexes = assembly.llm, assembly.recipe, {}
    text_length = min(DEFAULT_TEXT_LENGTH, llm.longest or DEFAULT_TEXT_LENGTH)
    recorder = Recorder(builder, recipe.data, llm.context(), text_length, assumes_no_thoughts)
    for split, sets in files.items():
        try:
            every_source = [source for _, sources in sets for source in sources]
            indexed = Indexer(recorder, recipe.train.timeout).index(every_source, reporter.indexing)
        finally:
            reporter.finish()
        mixture = [(len(sources), entry.weight) for entry, sources in sets if entry.weight and len(sets) > 1]
        indexes[split] = index = Index(indexed, mixture)
        each = iter(indexed)
        for entry, sources in sets:
            _report(entry, sources[0].schema, [next(each) for _ in sources], builder.chat, reporter)
        empty = [entry for (entry, _), (size, _) in zip(sets, index.mixture, strict=False) if not size]
        if empty or not len(index):
            paths = ", ".join(entry.path for entry in empty or [entry for entry, _ in sets])
            raise MotleyError(f"data.{split}: no usable sample in {paths}")
    for split, index in indexes.items():
        reporter.note(f"data.{split}: {_totals(index, builder)}")
        for label, text in () if summarised else Omissions.of(index).lines():
            reporter.note(f"  {label}: {text}")
    return indexes


def _totals(index: Index, builder: SampleBuilder) -> str:
    kinds = dict.fromkeys(encoder.kind for encoder in builder.encoders)
    counts = [counted(len(index), "sample"), *(counted(index.count(kind), NOUNS[kind]) for kind in kinds)]
    tokens = f"{counted(int(index.tokens.sum()), 'token')} ({int(index.supervised.sum()):,} supervised)"
    return ", ".join([*counts, tokens])


def _report(entry: DataSet, schema: RowSchema, files: list[IndexedFile], chat: Chat, reporter: Reporter) -> None:
    def count(what: str) -> int:
        return sum(file.findings.count(what) for file in files)

    name = files[0].source if len(files) == 1 else entry.path
    for note, warning in WARNINGS.items():
        if count(note):
            reporter.warn(
                f"{name}: {warning.format(samples=counted(count(note), 'sample'), template=chat.template_name)}"
            )
    for kind, mark in PLACEHOLDERS.items():
        if count(mark):
            reporter.warn(f"{name}: {mark} is kept as text in {counted(count(mark), 'sample')} with no {NOUNS[kind]}")
    if schema.prompt and not count(notes.CAPTIONS):
        reporter.warn(f"{name}: `prompt` has no effect, since no row has only media and their text")
    for column in sorted(schema.named):
        if not count(notes.COLUMN + column):
            reporter.warn(f"{name}: `columns` names {column}, which no row has")
    faulty = [file for file in files if file.findings.skipped]
    for file in faulty[:LISTED]:
        reasons = ", ".join(f"{count:,} × {reason}" for reason, count in file.findings.reasons().items())
        lines = [f"  {place}: {message}" for place, _, message in file.findings.skipped[:LISTED]]
        lines += [f"  all are listed in {file.table.with_suffix('.json')}"] * (len(file.findings.skipped) > LISTED)
        reporter.warn("\n".join([f"{file.source}: skipped {reasons}", *lines]))
    if others := sum(len(file.findings.skipped) for file in faulty[LISTED:]):
        reporter.warn(f"{name}: skipped {counted(others, 'more sample')} in {counted(len(faulty) - LISTED, 'file')}")

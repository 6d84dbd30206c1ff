"""From a recipe's `data` to indexes, with what was found in them told to the user."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from motley.data import held_out
from motley.data.conversation import NOUNS, PLACEHOLDERS
from motley.data.index import notes
from motley.data.index.cache import cache_folder
from motley.data.index.indexer import IndexedFile, Indexer
from motley.data.index.reader import Index
from motley.data.index.records import Recorder, RowSource, ThoughtFound
from motley.data.rows.schema import RowSchema
from motley.data.sample_builder import EncoderInfo, SampleBuilder
from motley.data.sources.files import find_files
from motley.data.text.chat import Chat, ChatSettings
from motley.engine.input.summary import Omissions
from motley.engine.logging.reporter import Reporter, Silent
from motley.errors import MotleyError, counted
from motley.models.assembly import Assembly
from motley.objectives import CrossEntropy, Objective, objective_of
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


class DataSetFiles(NamedTuple):
    entry: DataSet
    sources: list[RowSource]


Files = dict[str, list[DataSetFiles]]  # by split


def data_files(recipe: Recipe, splits: Sequence[str] = ("train", "eval"), objective: Objective | None = None) -> Files:
    """The files of each data set. A split that has none is left out, as is a data set of weight 0.

    If `eval` is a share of `train`, either stands for the files of `train`, and `build_indexes` makes both of them.
    Their rows are read for this objective, or else for the recipe's.
    """
    objective = objective or objective_of(recipe.objective)
    files = {}
    for split in ["train"] if recipe.data.eval_share else splits:
        entries = [entry for entry in getattr(recipe.data, split) if entry.weight != 0]
        if entries:
            key = f"data.{split}"
            files[split] = [DataSetFiles(entry, _sources(key, entry, recipe.data, objective)) for entry in entries]
    return files


def _sources(key: str, entry: DataSet, data: Data, objective: Objective) -> list[RowSource]:
    """A data set's files, each with the set's own settings or else those of `data`."""
    media_root = entry.media_root or data.media_root
    if media_root and not Path(media_root).is_dir():
        raise MotleyError(f"{key if entry.media_root else 'data'}.media_root: there is no folder {media_root}")
    schema = RowSchema(
        columns=data.columns if entry.columns is None else entry.columns,
        prompt=entry.prompt or data.prompt,
        ignore=data.ignore if entry.ignore is None else entry.ignore,
        pairs=objective.pairs,
        value_columns=objective.columns,
    )
    sources = []
    for file in find_files(key, entry):
        folder = file if file.is_dir() else file.parent
        sources.append(RowSource(file, schema, Path(media_root or folder), entry.encoding or data.encoding))
    return sources


def sample_builder(assembly: Assembly, template_file: str | None) -> SampleBuilder:
    data = assembly.recipe.data
    encoders = tuple(_encoder_info(assembly, name) for name in assembly.towers)
    published = {
        kind: tokens for tower in assembly.towers.values() for kind, tokens in tower.encoder.media_tokens.items()
    }
    settings = ChatSettings(
        template_file,
        data.template_args,
        assembly.pinned.day,
        media=tuple(dict.fromkeys([*(tower.encoder.modality for tower in assembly.towers.values()), *published])),
        spellings_are_tokens=data.special_tokens == "tokens",
        published=published,
    )
    chat = Chat(assembly.llm.source.folder, assembly.llm.source.name, settings)
    downloads = cache_folder(data) / "downloads" if data.allow_downloads else None
    return SampleBuilder(chat, encoders, assembly.llm.vocabulary, downloads)


def _encoder_info(assembly: Assembly, name: str) -> EncoderInfo:
    tower = assembly.towers[name]
    settings = assembly.recipe.encoders[name]
    sizing = (settings.image_size, settings.min_tokens, settings.max_tokens, settings.window, tower.projector.merge)
    encoder = tower.encoder
    processor = encoder.processor.to_json_string() if encoder.processor else None
    described = repr((sizing, encoder.frame_sampling, processor, version("transformers") if processor else None))
    joint_layouts = encoder.joint_layouts if encoder.lays_out_jointly else None
    return EncoderInfo(encoder.kinds(), encoder.layout, tower.projector.rows, described, joint_layouts)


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
        training_reporter = reporter if "train" in files else Silent()
        switched_off = replace(builder, chat=builder.chat.with_thinking(False))
        try:
            indexes = build_indexes(
                assembly, switched_off, training, training_reporter, summarised, assumes_no_thoughts=True
            )
            builder = switched_off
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
    """The indexes by split, with the builder's template as it is. What indexing found is told to the reporter."""
    indexer = _indexer(assembly, builder, assumes_no_thoughts)
    indexes = {split: _index_split(split, sets, indexer, reporter) for split, sets in files.items()}
    if assembly.recipe.data.eval_share and "train" in indexes:
        indexes = _with_share_held_out(indexes["train"], files["train"], assembly.recipe)
    for split, index in indexes.items():
        reporter.note(f"data.{split}: {_totals(index, builder)}")
        if not summarised and not (index.split and index.split.is_held_out):  # omissions are those of whole files
            for label, text in Omissions.of(index).lines():
                reporter.note(f"  {label}: {text}")
    return indexes


def index_rows(
    assembly: Assembly, builder: SampleBuilder, entry: DataSet, reporter: Reporter, as_prompts: bool
) -> Index:
    """The rows of `--data`, as in supervised training, or each as one sample that ends where the model is to go on."""
    sources = _sources("--data", entry, assembly.recipe.data, CrossEntropy())
    sources = [replace(source, schema=replace(source.schema, as_prompts=as_prompts)) for source in sources]
    indexed = _indexed(sources, _indexer(assembly, builder), reporter)
    _warn_of_skipped(entry.path, indexed, reporter)
    index = Index(indexed)
    if not len(index):
        raise MotleyError(f"--data: no usable row in {entry.path}")
    noun = "prompt" if as_prompts else "sample"
    reporter.note(", ".join([f"--data: {counted(len(index), noun)}", *_media_counts(index, builder)]))
    for label, text in Omissions.of(index).lines():
        reporter.note(f"  {label}: {text}")
    return index


def _indexer(assembly: Assembly, builder: SampleBuilder, assumes_no_thoughts: bool = False) -> Indexer:
    llm = assembly.llm
    text_length = min(DEFAULT_TEXT_LENGTH, llm.longest or DEFAULT_TEXT_LENGTH)
    recorder = Recorder(builder, assembly.recipe.data, llm.context(), text_length, assumes_no_thoughts)
    return Indexer(recorder, assembly.recipe.train.timeout)


def _indexed(sources: list[RowSource], indexer: Indexer, reporter: Reporter) -> list[IndexedFile]:
    try:
        return indexer.index(sources, reporter.indexing)
    finally:
        reporter.finish()


def _with_share_held_out(whole: Index, sets: list[DataSetFiles], recipe: Recipe) -> dict[str, Index]:
    share = recipe.data.eval_share
    assert share is not None
    seed = recipe.train.seed if recipe.data.eval_seed is None else recipe.data.eval_seed
    training, evaluation = held_out.split(whole, [len(sources) for _, sources in sets], share, seed)
    if not len(evaluation):
        raise MotleyError(f"data.eval: a share of {share:g} holds out no usable row; raise it, or name a file")
    if not len(training) or not all(samples for samples, _ in training.mixture):
        raise MotleyError(f"data.eval: a share of {share:g} leaves a data set no usable row to train on; lower it")
    return {"train": training, "eval": evaluation}


def _index_split(split: str, sets: list[DataSetFiles], indexer: Indexer, reporter: Reporter) -> Index:
    indexed = _indexed([source for _, sources in sets for source in sources], indexer, reporter)
    remaining = iter(indexed)
    for entry, sources in sets:
        files = list(islice(remaining, len(sources)))
        name = str(files[0].source) if len(files) == 1 else entry.path
        _warn_of_notes(name, files, sources[0].schema, indexer.recorder.builder.chat, reporter)
        _warn_of_skipped(name, files, reporter)

    mixture = [(len(sources), entry.weight) for entry, sources in sets if entry.weight and len(sets) > 1]
    index = Index(indexed, mixture)
    paths = [entry.path for entry, _ in sets]
    empty_paths = [path for path, (samples, _) in zip(paths, index.mixture, strict=False) if not samples]
    if empty_paths or not len(index):
        raise MotleyError(f"data.{split}: no usable sample in {', '.join(empty_paths or paths)}")
    return index


def _totals(index: Index, builder: SampleBuilder) -> str:
    tokens = f"{counted(int(index.tokens.sum()), 'token')} ({int(index.supervised.sum()):,} supervised)"
    return ", ".join([counted(len(index), "sample"), *_media_counts(index, builder), tokens])


def _media_counts(index: Index, builder: SampleBuilder) -> list[str]:
    main_kinds = {encoder.kinds[0] for encoder in builder.encoders}
    kinds = [kind for kind in builder.kinds if kind in main_kinds or index.count(kind)]
    return [counted(index.count(kind), NOUNS[kind]) for kind in kinds]


def _warn_of_notes(name: str, files: list[IndexedFile], schema: RowSchema, chat: Chat, reporter: Reporter) -> None:
    def count(what: str) -> int:
        return sum(file.findings.count(what) for file in files)

    for note, warning in WARNINGS.items():
        if count(note):
            samples = counted(count(note), "sample")
            reporter.warn(f"{name}: {warning.format(samples=samples, template=chat.template_name)}")
    for kind, placeholder in PLACEHOLDERS.items():
        if count(placeholder):
            samples = counted(count(placeholder), "sample")
            reporter.warn(f"{name}: {placeholder} is kept as text in {samples} with no {NOUNS[kind]}")
    if schema.prompt and not count(notes.CAPTIONS):
        reporter.warn(f"{name}: `prompt` has no effect, since no row has only media and their text")
    for column in sorted(schema.named):
        if not count(notes.COLUMN + column):
            reporter.warn(f"{name}: `columns` names {column}, which no row has")


def _warn_of_skipped(name: str, files: list[IndexedFile], reporter: Reporter) -> None:
    faulty = [file for file in files if file.findings.skipped]
    for file in faulty[:LISTED]:
        skipped = file.findings.skipped
        reasons = ", ".join(f"{count:,} × {reason}" for reason, count in file.findings.reasons().items())
        lines = [f"{file.source}: skipped {reasons}"]
        lines += [f"  {place}: {message}" for _, place, _, message in skipped[:LISTED]]
        if len(skipped) > LISTED:
            lines.append(f"  all are listed in {file.table.with_suffix('.json')}")
        reporter.warn("\n".join(lines))
    if unlisted := faulty[LISTED:]:
        samples = sum(len(file.findings.skipped) for file in unlisted)
        reporter.warn(f"{name}: skipped {counted(samples, 'more sample')} in {counted(len(unlisted), 'file')}")

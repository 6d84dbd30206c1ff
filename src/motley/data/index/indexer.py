"""Reading data files, once, into cached Arrow tables of tokenized samples."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import chain, groupby, islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from filelock import Timeout

from motley import durable
from motley.data.formats import format_names, read_rows
from motley.data.formats.file import DataFile, Row
from motley.data.index import notes
from motley.data.index.cache import ABOUT, FINDINGS, LOCK, MEDIA, TABLE, THINKS, cache_folder, mark_used
from motley.data.index.records import SCHEMA, WATCHED_MEDIA, Findings, Recorder, RowSource, ThoughtFound
from motley.data.index.workers import in_order
from motley.data.media.locations import stamp
from motley.data.rows.videos import SAMPLING_KEY
from motley.data.sample_builder import EncoderInfo
from motley.data.sources.files import contents_stamp
from motley.errors import MotleyError
from motley.lifetime import cores
from motley.locks import locked
from motley.recipe.files import inline
from motley.schedule.media_layout import MediaSize

VERSION = 12  # of the cache; raise it when the same input comes to be read differently
CHUNK_ROWS = 512  # that a process is given at once
CHUNK_BYTES = 2**21
FEWEST_ENDED = 5  # rows that must end in the end token before that is taken for a habit
LOCK_POLL = 1.0  # seconds
MOST_PROCESSES = 32  # one process reads for them all
PROBES = ((1, 1), (32, 32), (640, 480), (4000, 300), (100_000, 8000))  # sizes whose token counts enter the key

Progress = Callable[[float, int], None]  # the share that is done, and the rows so far


@dataclass(frozen=True)
class IndexedFile:
    source: Path
    table: Path
    findings: Findings


class _Chunk(NamedTuple):
    """Consecutive rows of one file: a task for a process."""

    table: Path
    source: RowSource
    rows: list[Row]
    first: int  # the first row's number in its file
    done: float  # the share of all work, after it
    fault: MotleyError | None = None  # of the file, right after these rows


class _Recorded(NamedTuple):
    """What a process has made of a chunk."""

    table: Path
    records: pa.RecordBatch
    findings: Findings
    done: float


def _hashed(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _probe(encoder: EncoderInfo) -> list[object]:
    """What an encoder makes of a few sizes, which shows a change that its settings do not."""
    results: list[object] = []
    for width, height in PROBES:
        with suppress(ValueError):
            layout = encoder.layout(MediaSize(encoder.kinds[0], width, height))
            results.append((layout, [encoder.rows(piece.patches) for piece in layout.pieces]))
    return results


def _settings_key(recorder: Recorder) -> str:
    """A hash of all that an index depends on, apart from its own file."""
    builder = recorder.builder
    settings = recorder.settings
    encoders = [(encoder.kinds, encoder.settings, _probe(encoder)) for encoder in builder.encoders]
    lengths = (settings.max_length, settings.too_long, recorder.context, recorder.text_length)
    rules = (settings.on_bad_sample, settings.allow_downloads, settings.special_tokens, recorder.assumes_no_thoughts)
    return _hashed(VERSION, format_names(), builder.chat.fingerprint(), builder.vocabulary, encoders, lengths, rules)


class Indexer:
    def __init__(self, recorder: Recorder, patience: float) -> None:
        """`patience` is how many seconds to wait for another process that holds the lock and makes no progress."""
        workers = recorder.settings.workers
        self.recorder = recorder
        self.patience = patience
        self.folder = cache_folder(recorder.settings)
        self.processes = min(cores(), MOST_PROCESSES) if workers is None else workers
        self._key = _settings_key(recorder)

    def index(self, sources: Sequence[RowSource], progress: Progress = lambda share, rows: None) -> list[IndexedFile]:
        """Each file's table: from the cache, unless it has changed. Processes that ask together wait for the first."""
        tables = [self._table_of(source) for source in sources]
        if any(table.with_suffix(THINKS).exists() for table in tables):
            raise ThoughtFound
        try:
            findings = self._cached_or_built(dict(zip(tables, sources, strict=True)), progress)
        except OSError as error:
            raise MotleyError(f"data.cache: cannot write the index to {self.folder}: {error}") from None
        except BrokenExecutor:
            raise MotleyError("data.workers: a process died while indexing; if memory ran out, use fewer") from None
        files = [
            IndexedFile(source.path, table, findings[table]) for source, table in zip(sources, tables, strict=True)
        ]
        _refuse_unread_keys(files)
        return files

    def _table_of(self, source: RowSource) -> Path:
        return self.folder / f"{_hashed(self._key, source, contents_stamp(source.path))}{TABLE}"

    def _cached_or_built(self, sources: dict[Path, RowSource], progress: Progress) -> dict[Path, Findings]:
        """Both the sources and their findings are by table."""
        watched = max(WATCHED_MEDIA // max(len(sources), 1), 1)
        found: dict[Path, Findings] = {}

        def still_stale() -> dict[Path, RowSource]:
            for table in sources:
                if table not in found and (findings := _cached(table, watched)):
                    found[table] = findings
                    mark_used(table.with_suffix(ABOUT))
            return {table: source for table, source in sources.items() if table not in found}

        if still_stale():
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._lock():
                found.update(self._build(still_stale(), progress))  # another process may have built some meanwhile
        return found

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """Holds the lock of this cache. Its holder may take any time, as long as it keeps touching `_heartbeat`."""
        lock = self.folder / f"{self._key}{LOCK}"
        last_beat = stamp(self._heartbeat)
        deadline = time.monotonic() + self.patience
        with ExitStack() as held:
            while True:
                try:
                    held.enter_context(locked(lock, LOCK_POLL))
                    break
                except Timeout:
                    if (beat := stamp(self._heartbeat)) != last_beat:
                        last_beat = beat
                        deadline = time.monotonic() + self.patience
                if time.monotonic() > deadline:
                    raise MotleyError(
                        f"data.cache: another process holds {lock}, and has indexed nothing for {self.patience:g} s "
                        "(train.timeout). End that process, or choose another data.cache"
                    )
            yield

    @property
    def _heartbeat(self) -> Path:
        return self.folder / f"{self._key}.progress"

    def _build(self, stale: dict[Path, RowSource], progress: Progress) -> dict[Path, Findings]:
        def reported(results: Iterator[_Recorded]) -> Iterator[_Recorded]:
            rows = 0
            for result in results:
                yield result
                self._heartbeat.touch()
                rows += result.findings.count(notes.ROWS)
                progress(result.done, rows)

        with closing(in_order(self._recorded, _chunks(stale), self.processes)) as results:
            by_table = groupby(reported(results), key=lambda result: result.table)
            return {table: _write_table(table, stale[table], parts) for table, parts in by_table}

    def _recorded(self, chunk: _Chunk) -> _Recorded:
        try:
            records, findings = self.recorder(chunk.source, chunk.rows, chunk.first)
        except ThoughtFound:
            chunk.table.with_suffix(THINKS).touch()  # so that the next start need not read so far again
            raise
        if chunk.fault:
            raise chunk.fault
        return _Recorded(chunk.table, records, findings, chunk.done)


def _write_table(table: Path, source: RowSource, parts: Iterable[_Recorded]) -> Findings:
    """Writes one file's table, and then its findings, whose presence marks the table as whole."""
    findings = Findings()
    samples = 0
    draft = durable.draft_of(table)
    try:
        with pa.OSFile(str(draft), "wb") as sink, pa.ipc.new_file(sink, SCHEMA) as writer:
            for part in parts:
                writer.write_batch(part.records)
                samples += len(part.records)
                findings.add(part.findings)
        _check_whole_file(source, findings, samples)
        durable.sync(draft)
        table.with_suffix(FINDINGS).unlink(missing_ok=True)
        draft.replace(table)
        durable.replace(table.with_suffix(FINDINGS), json.dumps(asdict(findings)))
    finally:
        draft.unlink(missing_ok=True)
    return findings


def _cached(table: Path, watched: int) -> Findings | None:
    """A table's findings, if it is whole, and its faulty media and `watched` of its others are as they were."""
    try:
        findings = Findings(**json.loads(table.with_suffix(FINDINGS).read_bytes()))
        with pa.OSFile(str(table)) as file:
            pa.ipc.open_file(file)
    except (OSError, ValueError, TypeError):
        return None
    stamps = chain(findings.faulty.items(), islice(findings.watched.items(), watched))
    return findings if all(stamp(path) == then for path, then in stamps) else None


def _chunks(stale: dict[Path, RowSource]) -> Iterator[_Chunk]:
    """Each file begins with an empty chunk, so that the file before it is complete before any of its rows can fail."""
    sizes = [source.path.stat().st_size for source in stale.values()]
    total_bytes = max(sum(sizes), 1)
    done_bytes = 0
    for (table, source), size in zip(stale.items(), sizes, strict=True):
        table.with_suffix(ABOUT).write_text(str(source.path), encoding="utf-8", errors="backslashreplace")
        file = DataFile(source.path, source.schema.names(), table.with_suffix(MEDIA), source.encoding)
        yield _Chunk(table, source, [], 0, done_bytes / total_bytes)
        rows: list[Row] = []
        first = 0
        chunk_bytes = 0
        try:
            for row in read_rows(file):
                rows.append(row)
                chunk_bytes += row.size
                if len(rows) == CHUNK_ROWS or chunk_bytes > CHUNK_BYTES:
                    yield _Chunk(table, source, rows, first, (done_bytes + size * file.share()) / total_bytes)
                    first += len(rows)
                    rows = []
                    chunk_bytes = 0
        except MotleyError as fault:
            yield _Chunk(table, source, rows, first, 1.0, fault)
            return
        done_bytes += size
        yield _Chunk(table, source, rows, first, done_bytes / total_bytes)


def _check_whole_file(source: RowSource, findings: Findings, samples: int) -> None:
    """Refuses a file for what no single row shows."""
    if findings.count(notes.UNTITLED) >= samples > 0 and not source.schema.as_prompts:
        raise MotleyError(
            f"{source.path}: its media have no text, since no row has a column such as `text` or `caption`. "
            "Name the one that holds it, as in data.columns: {text: label}"
        )
    rendered = findings.count(notes.RENDERED)
    ended = findings.count(notes.ENDED)
    with_special_tokens = rendered + (ended if ended >= FEWEST_ENDED else 0)
    if 2 * with_special_tokens > findings.count(notes.ROWS):
        how = "are chats that have been through a template" if rendered >= ended else "end in the model's end token"
        raise MotleyError(
            f"{source.path}: most rows {how}, so their special tokens may be meant as tokens or as text. "
            "Set `data.special_tokens: tokens` or `data.special_tokens: text`"
        )


def _refuse_unread_keys(files: Sequence[IndexedFile]) -> None:
    """Lists the unread keys of all files at once, so that one line of the recipe settles them."""
    places: dict[str, str] = {}
    for file in files:
        for key, place in file.findings.unread_keys.items():
            places.setdefault(key, f"{file.source}, {place}")
    if places:
        listed = "".join(f"\n  {key}: first in {place}" for key, place in sorted(places.items()))
        cure = "Move what is to be learnt into `content`. "
        if any(map(SAMPLING_KEY.fullmatch, places)):
            cure += "How videos are sampled is set for all rows, by encoders.image.fps, max_frames and max_tokens. "
        raise MotleyError(
            f"turns or parts have keys that Motley does not read:{listed}\n{cure}"
            f"To leave the rest out, set `data.ignore: {inline(sorted(places))}`"
        )

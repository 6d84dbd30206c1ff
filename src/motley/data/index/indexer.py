"""Reading data files, once, into cached Arrow tables of tokenized samples."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from itertools import chain, groupby, islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from filelock import Timeout

from motley import durable
from motley.data.formats import read_rows
from motley.data.formats.file import DataFile, Row
from motley.data.index import notes
from motley.data.index.records import SCHEMA, WATCHED_MEDIA, Findings, Recorder, RowSource, ThoughtFound
from motley.data.index.workers import in_order
from motley.data.media.locations import stamp
from motley.data.sources.files import contents_stamp
from motley.errors import MotleyError
from motley.lifetime import cores
from motley.locks import locked
from motley.recipe import Data
from motley.recipe.files import inline

VERSION = 7  # of the cache; raise it when the same input comes to be read differently
CHUNK_ROWS, CHUNK_BYTES = 512, 2**21
THINKS = ".thinks"  # the ending of a file that stands in for the table of data that has a thought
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
    table: Path
    source: RowSource
    rows: list[Row]
    done: float  # the share of all work, after it
    fault: MotleyError | None = None  # of the file, right after these rows


class _Recorded(NamedTuple):
    table: Path
    records: pa.RecordBatch
    findings: Findings
    done: float


def cache_folder(settings: Data) -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "motley"
    return Path(settings.cache or os.environ.get("MOTLEY_CACHE") or shared).absolute()


def _hashed(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


class Indexer:
    def __init__(self, record: Recorder, patience: float) -> None:
        """`patience` is how many seconds to wait for another process that holds the lock and makes no progress."""
        builder, settings = record.builder, record.settings
        self.record, self.patience, self.folder = record, patience, cache_folder(settings)
        self.processes = min(cores(), MOST_PROCESSES) if settings.workers is None else settings.workers
        encoders = [(kind, how, [rows(*size) for size in PROBES]) for kind, rows, how in builder.encoders]
        rules = (settings.max_length, settings.too_long, settings.on_bad_sample, settings.allow_downloads)
        more_rules = (settings.special_tokens, record.context, record.text_length, record.assumes_no_thoughts)
        self._key = _hashed(VERSION, builder.chat.fingerprint(), builder.vocabulary, encoders, rules, more_rules)

    def index(self, sources: Sequence[RowSource], progress: Progress = lambda share, rows: None) -> list[IndexedFile]:
        """From the cache, but for files that changed. Processes that ask together wait for the first."""
        tables = [
            self.folder / f"{_hashed(self._key, source, contents_stamp(source.path))}.arrow" for source in sources
        ]
        if any(table.with_suffix(THINKS).exists() for table in tables):
            raise ThoughtFound
        watched = max(WATCHED_MEDIA // max(len(tables), 1), 1)
        found = {table: _cached(table, watched) for table in tables}
        try:
            if None in found.values():
                self.folder.mkdir(parents=True, exist_ok=True)
                with self._turn():
                    found = {table: findings or _cached(table, watched) for table, findings in found.items()}
                    stale = {table: source for table, source in zip(tables, sources, strict=True) if not found[table]}
                    found |= self._build(stale, progress)
        except OSError as error:
            raise MotleyError(f"data.cache: cannot write the index to {self.folder}: {error}") from None
        except BrokenExecutor:
            raise MotleyError("data.workers: a process died while indexing; if memory ran out, use fewer") from None
        pairs = zip(sources, tables, strict=True)
        files = [IndexedFile(source.path, table, found[table] or Findings()) for source, table in pairs]
        _refuse_unread_keys(files)
        return files

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Holds the lock of this cache. Its holder may take any time, as long as it keeps touching `_heartbeat`."""
        lock = self.folder / f"{self._key}.lock"
        last_beat, deadline = stamp(self._heartbeat), time.monotonic() + self.patience
        with ExitStack() as held:
            while True:
                try:
                    held.enter_context(locked(lock, LOCK_POLL))
                    break
                except Timeout:
                    if stamp(self._heartbeat) != last_beat:
                        last_beat, deadline = stamp(self._heartbeat), time.monotonic() + self.patience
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
        built, rows = {}, 0
        with closing(in_order(self._recorded, _chunks(stale), self.processes)) as results:
            for table, parts in groupby(results, key=lambda part: part.table):
                findings, draft, kept = Findings(), durable.draft_of(table), 0
                try:
                    with pa.OSFile(str(draft), "wb") as sink, pa.ipc.new_file(sink, SCHEMA) as writer:
                        for part in parts:
                            writer.write_batch(part.records)
                            self._heartbeat.touch()
                            kept += len(part.records)
                            findings.add(part.findings)
                            rows += part.findings.count(notes.ROWS)
                            progress(part.done, rows)
                    _check(stale[table], findings, kept)
                    durable.sync(draft)
                    table.with_suffix(".json").unlink(missing_ok=True)  # the notes, written last, mark it as whole
                    draft.replace(table)
                    durable.replace(table.with_suffix(".json"), json.dumps(asdict(findings)))
                finally:
                    draft.unlink(missing_ok=True)
                built[table] = findings
        return built

    def _recorded(self, chunk: _Chunk) -> _Recorded:
        try:
            records, findings = self.record(chunk.source, chunk.rows)
        except ThoughtFound:
            chunk.table.with_suffix(THINKS).touch()  # so that the next start need not read so far again
            raise
        if chunk.fault:
            raise chunk.fault
        return _Recorded(chunk.table, records, findings, chunk.done)


def _cached(table: Path, watched: int) -> Findings | None:
    """None unless the table is whole, and its faulty media and `watched` of its others are as they were."""
    try:
        findings = Findings(**json.loads(table.with_suffix(".json").read_bytes()))
        with pa.OSFile(str(table)) as file:
            pa.ipc.open_file(file)
    except (OSError, ValueError, TypeError):
        return None
    stamps = chain(findings.faulty.items(), islice(findings.watched.items(), watched))
    return findings if all(stamp(path) == then for path, then in stamps) else None


def _chunks(stale: dict[Path, RowSource]) -> Iterator[_Chunk]:
    """Each file begins with an empty one, so that the file before it is complete before any of its own can fail."""
    sizes = [source.path.stat().st_size for source in stale.values()]
    total, before = max(sum(sizes), 1), 0
    for (table, source), size in zip(stale.items(), sizes, strict=True):
        file, rows, held = (
            DataFile(source.path, source.schema.names(), table.with_suffix(".media"), source.encoding),
            list[Row](),
            0,
        )
        yield _Chunk(table, source, [], before / total)
        try:
            for row in read_rows(file):
                rows.append(row)
                if len(rows) == CHUNK_ROWS or (held := held + row.size) > CHUNK_BYTES:
                    yield _Chunk(table, source, rows, (before + size * file.share()) / total)
                    rows, held = [], 0
        except MotleyError as fault:
            yield _Chunk(table, source, rows, 1.0, fault)
            return
        yield _Chunk(table, source, rows, (before := before + size) / total)


def _check(source: RowSource, findings: Findings, kept: int) -> None:
    """What only a whole file shows."""
    if findings.count(notes.UNTITLED) >= kept > 0:
        raise MotleyError(
            f"{source.path}: its media have no text, since no row has a column such as `text` or `caption`. "
            "Name the one that holds it, as in data.columns: {text: label}"
        )
    rendered, ended = findings.count(notes.RENDERED), findings.count(notes.ENDED)
    marked = rendered + (ended if ended >= FEWEST_ENDED else 0)
    if 2 * marked > findings.count(notes.ROWS):
        how = "are chats that have been through a template" if rendered >= ended else "end in the model's end token"
        raise MotleyError(
            f"{source.path}: most rows {how}, so their special tokens may be meant as tokens or as text. "
            "Set `data.special_tokens: tokens` or `data.special_tokens: text`"
        )


def _refuse_unread_keys(files: Sequence[IndexedFile]) -> None:
    """All at once, so that one line of the recipe settles them."""
    places: dict[str, str] = {}
    for file in files:
        for key, place in file.findings.unread_keys.items():
            places.setdefault(key, f"{file.source}, {place}")
    if places:
        listed = "".join(f"\n  {key}: first in {place}" for key, place in sorted(places.items()))
        raise MotleyError(
            f"turns or parts have keys that Motley does not read:{listed}\nMove what is to be learnt into `content`. "
            f"To leave the rest out, set `data.ignore: {inline(sorted(places))}`"
        )

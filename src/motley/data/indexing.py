"""Reading a data file, once, into a cached Arrow table of tokenized samples."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock

from motley.data.conversation import read_conversation
from motley.data.images import MISSING, locate
from motley.data.problems import BadSample
from motley.data.rows import read_rows
from motley.data.sample import Sample, Sampler
from motley.errors import MotleyError
from motley.recipe import Data

VERSION = 2  # of the cache; raise it when the same input comes to be read differently
BATCH_ROWS = 1024
HARMLESS = TOO_LONG, CUT_AWAY, UNSUPERVISED = "too long", "no answer left after truncation", "nothing supervised"
ITEM = pa.struct(
    [
        *((name, pa.int32()) for name in ("encoder", "position", "rows", "width", "height")),
        ("location", pa.large_string()),
    ]
)
SCHEMA = pa.schema(
    {
        "line": pa.int64(),
        "tokens": pa.int32(),
        "supervised": pa.int32(),
        "ids": pa.large_list(pa.int32()),
        "answers": pa.list_(pa.list_(pa.int32(), 2)),
        "items": pa.list_(ITEM),
        "truncated": pa.bool_(),
        "digest": pa.int64(),
    }
)


@dataclass
class Findings:
    """What indexing met in one file, beside the samples that it kept."""

    truncated: int = 0
    spelled_placeholder: int = 0  # samples without an image whose text has <image>
    skipped: list[tuple[int, str, str]] = field(default_factory=list)  # line, reason, message
    missing: list[str] = field(default_factory=list)  # files whose absence cost a sample

    def bad(self) -> int:
        """Skipped for a fault, and not for their length or for having no answer."""
        return sum(count for reason, count in self.reasons().items() if reason not in HARMLESS)

    def reasons(self) -> Counter[str]:
        return Counter(reason for _, reason, _ in self.skipped)


@dataclass(frozen=True)
class IndexedFile:
    source: Path
    table: Path
    findings: Findings


def cache_folder(settings: Data) -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "motley"
    return Path(settings.cache or os.environ.get("MOTLEY_CACHE") or shared).absolute()


class Indexer:
    def __init__(self, sampler: Sampler, settings: Data) -> None:
        self.sampler, self.settings = sampler, settings
        row_counts = [count(*size) for count in sampler.row_counts for size in ((32, 32), (640, 480), (4000, 300))]
        rules = (settings.max_length, settings.too_long, settings.on_bad_sample, settings.media_root)
        self._key = (VERSION, sampler.chat.fingerprint(), sampler.vocabulary, row_counts, rules)

    def index(self, file: Path) -> IndexedFile:
        """From the cache if it is there. Processes that ask together wait for the first."""
        status, folder = file.stat(), cache_folder(self.settings)
        key = (*self._key, str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        table = folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.arrow"
        notes = table.with_suffix(".json")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(table.with_suffix(".lock")):
                findings = Findings(**json.loads(notes.read_bytes())) if table.exists() and notes.exists() else None
                if findings is None or any(map(os.path.exists, findings.missing)):
                    findings = self._write(file, table, notes)
        except OSError as error:
            raise MotleyError(f"data.cache: cannot write the index to {folder}: {error}") from None
        return IndexedFile(file, table, findings)

    def _write(self, file: Path, table: Path, notes: Path) -> Findings:
        findings, draft = Findings(), table.with_suffix(".draft")
        table.unlink(missing_ok=True)
        try:
            with pa.ipc.new_file(str(draft), SCHEMA) as writer:
                records = self._records(file, findings)
                while batch := list(islice(records, BATCH_ROWS)):
                    writer.write_batch(pa.RecordBatch.from_pylist(batch, SCHEMA))
            notes.write_text(json.dumps(asdict(findings)), encoding="utf-8")
            draft.replace(table)
        finally:
            draft.unlink(missing_ok=True)
        return findings

    def _records(self, file: Path, findings: Findings) -> Iterator[dict[str, Any]]:
        root = Path(self.settings.media_root or file.parent)
        for line, row in read_rows(file):
            try:
                sample = self._sample(row, root, findings)
            except BadSample as bad:
                if self.settings.on_bad_sample == "error":
                    raise MotleyError(f"{file}, line {line}: {bad}. {_cure(bad)}") from None
                findings.skipped.append((line, bad.reason, str(bad)))
                continue
            if (length := len(sample.ids)) > self.settings.max_length:
                excess = f"{length} tokens, over data.max_length {self.settings.max_length}"
                if self.settings.too_long == "error":
                    raise MotleyError(f"{file}, line {line}: {excess}. Raise that, or set data.too_long to truncate")
                sample = replace(sample.cut(self.settings.max_length), truncated=True)
                if self.settings.too_long == "skip" or not sample.supervised:
                    reason = TOO_LONG if self.settings.too_long == "skip" else CUT_AWAY
                    findings.skipped.append((line, reason, f"{reason}: {excess}"))
                    continue
                findings.truncated += 1
            elif not sample.supervised:
                findings.skipped.append((line, UNSUPERVISED, f"{UNSUPERVISED}: it has no answer to learn"))
                continue
            counts = {"tokens": len(sample.ids), "supervised": sample.supervised, "digest": sample.digest(root)}
            yield {**vars(sample), "line": line, **counts}

    def _sample(self, row: Any, root: Path, findings: Findings) -> Sample:
        if isinstance(row, BadSample):
            raise row
        conversation = read_conversation(row)
        findings.spelled_placeholder += not conversation.images() and conversation.spells_placeholder()
        try:
            return self.sampler.sample(conversation, root)
        except BadSample as bad:
            if bad.reason == MISSING:
                locations = (locate(reference, root) for reference in conversation.images())
                findings.missing += [at for at in locations if not at.startswith("data:") and not os.path.exists(at)]
            raise


def _cure(bad: BadSample) -> str:
    mend = "Paths are relative to the data file or to data.media_root; mend it" if bad.reason == MISSING else "Mend it"
    return f"{mend}, or set data.on_bad_sample to skip"

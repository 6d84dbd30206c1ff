"""From some rows of a data file to records of the index, and what was met on the way."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from motley.data.conversation import Conversation
from motley.data.formats.file import Row
from motley.data.locations import is_path, stamp
from motley.data.problems import BadSample
from motley.data.sample import Sample, Sampler
from motley.data.shapes import Shapes, is_caption
from motley.errors import MotleyError
from motley.recipe import Data
from motley.recipe.columns import column_name

HARMLESS = TOO_LONG, CUT_AWAY, UNSUPERVISED = "too long", "no answer left after truncation", "nothing supervised"
TRUNCATED, CAPTIONS, EMPTY, UNTITLED = "truncated", "captions", "empty captions", "no caption column"
COLUMN, UNREAD = "column ", "unread media in "  # before a column's name
WIDE = "with wide images"
WATCHED_MEDIA = 10_000  # files that are looked at before an index is used again; others are checked as they are read
ITEM = pa.struct(
    {
        **dict.fromkeys(("encoder", "position", "rows", "medium"), pa.int32()),
        **dict.fromkeys(("width", "height", "start", "file_frames", "checksum"), pa.int64()),
        "location": pa.large_string(),
        "kind": pa.string(),
        "wide": pa.bool_(),
    }
)
SCHEMA = pa.schema(
    {
        "place": pa.string(),
        "tokens": pa.int32(),
        "supervised": pa.int32(),
        "ids": pa.large_list(pa.int32()),
        "answers": pa.list_(pa.list_(pa.int32(), 2)),
        "items": pa.list_(ITEM),
        "truncated": pa.bool_(),
        "plain": pa.bool_(),
        "digest": pa.int64(),
    }
)


@dataclass
class Findings:
    """What indexing met in one file, beside the samples that it kept."""

    counts: dict[str, int] = field(default_factory=dict)  # of the notes above, kinds of media, placeholders, columns
    skipped: list[tuple[str, str, str]] = field(default_factory=list)  # place, reason, message
    faulty: dict[str, str] = field(default_factory=dict)  # media files that cost a sample, each with its `stamp`
    watched: dict[str, str] = field(default_factory=dict)  # the first media files of the other samples, likewise

    def count(self, what: str) -> int:
        return self.counts.get(what, 0)

    def add(self, other: "Findings") -> None:
        self.counts = dict(Counter(self.counts) + Counter(other.counts))
        self.skipped += other.skipped
        self.faulty |= other.faulty
        self.watched.update(islice(other.watched.items(), WATCHED_MEDIA - len(self.watched)))

    def bad(self) -> int:
        """Skipped for a fault, and not for their length or for having no answer."""
        return sum(count for reason, count in self.reasons().items() if reason not in HARMLESS)

    def reasons(self) -> Counter[str]:
        return Counter(reason for _, reason, _ in self.skipped)


@dataclass(frozen=True)
class Source:
    """A data file, and how to read it."""

    path: Path
    shapes: Shapes
    media_root: Path


@dataclass(frozen=True)
class Recorder:
    sampler: Sampler
    settings: Data

    def __call__(self, source: Source, rows: Sequence[Row]) -> tuple[pa.RecordBatch, Findings]:
        findings, counts, records = Findings(), Counter[str](), []
        read = [self._read(row.value, source, counts) for row in rows]
        encoded = iter(self.sampler.chat.encode_all([own for own, _ in read if isinstance(own, Conversation)]))
        for (place, _, _), (conversation, notes) in zip(rows, read, strict=True):
            try:
                if isinstance(conversation, BadSample):
                    raise conversation
                if isinstance(tokens := next(encoded), BadSample):
                    raise tokens
                sample = self._fitted(self.sampler.with_tokens(conversation, tokens, source.media_root), source, place)
            except BadSample as bad:
                if self.settings.on_bad_sample == "error" and bad.reason not in HARMLESS:
                    raise MotleyError(f"{source.path}, {place}: {bad}. {_cure(bad)}") from None
                findings.skipped.append((place, bad.reason, str(bad)))
                if bad.location and is_path(bad.location):
                    findings.faulty[bad.location] = stamp(bad.location)
                continue
            if notes or sample.items or sample.truncated:
                counts.update([*notes, *(items[0].kind for items in sample.media()), *[TRUNCATED] * sample.truncated])
            if any(item.wide for item in sample.items):
                counts[WIDE] += 1
            findings.watched |= {item.location: stamp(item.location) for item in sample.items if is_path(item.location)}
            sizes = {"tokens": len(sample.ids), "supervised": sample.supervised}
            items, digest = [item._asdict() for item in sample.items], sample.digest(source.media_root)
            records.append({**vars(sample), **sizes, "items": items, "place": place, "digest": digest})
        return pa.RecordBatch.from_pylist(records, SCHEMA), replace(findings, counts=dict(counts))

    def _read(self, row: Any, source: Source, counts: Counter[str]) -> tuple[Conversation | BadSample, list[str]]:
        """With what to count if the sample is kept."""
        if isinstance(row, BadSample):
            return row, []
        try:
            fields = source.shapes.fields(row)
            if source.shapes.columns:
                counts.update(COLUMN + column_name(name) for name in row)
            conversation = source.shapes.read(fields, partial(self.sampler.kind_of, media_root=source.media_root))
            self.sampler.check(conversation)
        except BadSample as bad:
            return bad, []
        notes = conversation.spelled_placeholders()
        if len(row) > len(fields) and not conversation.media():
            notes += [UNREAD + name for name in source.shapes.unread_media(row)]
        if not conversation.plain and is_caption(fields):
            notes += [CAPTIONS, *[EMPTY] * (fields.get("text") is None), *[UNTITLED] * ("text" not in fields)]
        return conversation, notes

    def _fitted(self, sample: Sample, source: Source, place: str) -> Sample:
        if not sample.supervised:
            raise BadSample(UNSUPERVISED, "it has no answer to learn")
        if len(sample.ids) <= self.settings.max_length:
            return sample
        excess = f"{len(sample.ids)} tokens, over data.max_length {self.settings.max_length}"
        if self.settings.too_long == "error":
            raise MotleyError(f"{source.path}, {place}: {excess}. Raise that, or set data.too_long to truncate")
        if self.settings.too_long == "skip":
            raise BadSample(TOO_LONG, excess)
        if not (cut := sample.cut(self.settings.max_length)).supervised:
            raise BadSample(CUT_AWAY, excess)
        return replace(cut, truncated=True)


def _cure(bad: BadSample) -> str:
    missing = bad.reason.startswith("missing")
    mend = "Paths are relative to the data file or to data.media_root; mend it" if missing else "Mend it"
    return f"{mend}, or set data.on_bad_sample to skip"

"""From some rows of a data file to records of the index, and what was met on the way."""

import os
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
from motley.data.index import notes
from motley.data.media.locations import is_path, stamp
from motley.data.problems import BadSample
from motley.data.rows.ambiguity import AMBIGUOUS
from motley.data.rows.media import MediaFiles
from motley.data.rows.reader import read_row
from motley.data.rows.schema import RowSchema
from motley.data.sample import Sample, SampleBuilder
from motley.errors import MotleyError
from motley.recipe import Data
from motley.recipe.schema import DEFAULT_TEXT_LENGTH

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

    counts: dict[str, int] = field(default_factory=dict)  # of `data.notes`, kinds of media, and placeholders
    skipped: list[tuple[str, str, str]] = field(default_factory=list)  # place, reason, message
    faulty: dict[str, str] = field(default_factory=dict)  # media files that cost a sample, each with its `stamp`
    watched: dict[str, str] = field(default_factory=dict)  # the first media files of the other samples, likewise
    unread_keys: dict[str, str] = field(default_factory=dict)  # in turns and parts, each with its first place

    def count(self, what: str) -> int:
        return self.counts.get(what, 0)

    def add(self, other: "Findings") -> None:
        self.counts = dict(Counter(self.counts) + Counter(other.counts))
        self.skipped += other.skipped
        self.faulty |= other.faulty
        self.unread_keys = other.unread_keys | self.unread_keys
        self.watched.update(islice(other.watched.items(), WATCHED_MEDIA - len(self.watched)))

    def bad(self) -> int:
        """Skipped for a fault, and not for their length or for having no answer."""
        return sum(count for reason, count in self.reasons().items() if reason not in notes.HARMLESS)

    def reasons(self) -> Counter[str]:
        return Counter(reason for _, reason, _ in self.skipped)


@dataclass(frozen=True)
class RowSource:
    """A data file, and how to read it."""

    path: Path
    schema: RowSchema
    media_root: Path
    encoding: str | None = None


class ThoughtFound(Exception):
    """In data that was being indexed on the assumption that it has none."""


@dataclass(frozen=True)
class Recorder:
    builder: SampleBuilder
    settings: Data
    context: int | None = None  # the most tokens that the model is made for
    text_length: int = DEFAULT_TEXT_LENGTH  # where the settings name none
    assumes_no_thoughts: bool = False

    def __call__(self, source: RowSource, rows: Sequence[Row]) -> tuple[pa.RecordBatch, Findings]:
        findings, counts, records = Findings(), Counter[str](), list[dict[str, Any]]()
        files = MediaFiles(
            partial(self.builder.kind_of, media_root=source.media_root),
            lambda reference: os.path.exists(os.path.join(source.media_root, reference)),
        )
        read = [(row.place, own) for row in rows for own in self._read(row, source, files, findings, counts)]
        conversations = [own for _, own in read if isinstance(own, Conversation)]
        encoded = iter(self.builder.chat.encode_all(conversations))
        for place, conversation in read:
            try:
                tokens = conversation if isinstance(conversation, BadSample) else next(encoded)
                if isinstance(tokens, BadSample):
                    raise tokens
                whole = self.builder.from_tokens(tokens, source.media_root)
                samples = self._fitted(whole, f"{source.path}, {place}", counts)
            except BadSample as bad:
                if findings.unread_keys:  # they are refused together, and may be the cause of this
                    continue
                self._skip(bad, source, place, findings)
                continue
            if tokens.notes:
                counts.update(tokens.notes)
            records += (self._record(sample, source, place, findings, counts) for sample in samples)
        return pa.RecordBatch.from_pylist(records, SCHEMA), replace(findings, counts=dict(counts))

    def _read(
        self, row: Row, source: RowSource, files: MediaFiles, findings: Findings, counts: Counter[str]
    ) -> Sequence[Conversation | BadSample]:
        counts[notes.ROWS] += 1
        if isinstance(row.value, BadSample):
            return [row.value]
        try:
            conversations, row_notes, unread_keys = read_row(row.value, source.schema, files)
            if unread_keys:
                findings.unread_keys = dict.fromkeys(sorted(unread_keys), row.place) | findings.unread_keys
                return []
            for conversation in conversations:
                self.builder.check_encoders(conversation)
                row_notes += self._notes_on(conversation)
        except BadSample as bad:
            return [bad]
        if row_notes:
            counts.update(row_notes)
        return conversations

    def _notes_on(self, conversation: Conversation) -> list[str]:
        renderer, last = self.builder.chat.renderer, conversation.turns[-1]
        if self.assumes_no_thoughts and renderer.has_thought(conversation):
            raise ThoughtFound
        found = conversation.spelled_placeholders()
        if last.supervised and not any(last.parts) and not last.calls and not last.thought:
            found.append(notes.EMPTY)
        if self.settings.special_tokens is None and (conversation.plain or conversation.paired):
            if renderer.is_rendered(conversation):
                found.append(notes.RENDERED)
            elif renderer.marks.eos and last.text().rstrip().endswith(renderer.marks.eos):
                found.append(notes.ENDED)
        return found

    def _skip(self, bad: BadSample, source: RowSource, place: str, findings: Findings) -> None:
        if self.settings.on_bad_sample == "error" and bad.reason not in notes.HARMLESS:
            raise MotleyError(f"{source.path}, {place}: {bad}{_cure(bad)}") from None
        findings.skipped.append((place, bad.reason, str(bad)))
        if bad.location and is_path(bad.location):
            findings.faulty[bad.location] = stamp(bad.location)

    def _record(
        self, sample: Sample, source: RowSource, place: str, findings: Findings, counts: Counter[str]
    ) -> dict[str, Any]:
        if sample.items:
            counts.update(items[0].kind for items in sample.media())
            counts[notes.WIDE] += any(item.wide for item in sample.items)
            findings.watched |= {item.location: stamp(item.location) for item in sample.items if is_path(item.location)}
        return {
            **vars(sample),
            "tokens": len(sample.ids),
            "supervised": sample.supervised,
            "items": [item._asdict() for item in sample.items],
            "place": place,
            "digest": sample.digest(source.media_root),
        }

    def _fitted(self, sample: Sample, place: str, counts: Counter[str]) -> list[Sample]:
        """Plain text is split. A chat is cut only where the settings ask for that."""
        if not sample.supervised:
            raise BadSample(notes.UNSUPERVISED, "it has no answer to learn")
        asked, policy = self.settings.max_length, self.settings.too_long
        limit = asked or (self.text_length if sample.plain else self.context)
        if limit is None or len(sample.ids) <= limit:
            return [sample]
        if sample.plain and policy in (None, "truncate"):
            return [piece for piece in sample.split(limit) if piece.supervised]

        bound = (
            f"data.max_length {limit}" if asked else f"{limit}" if sample.plain else f"the model's context of {limit}"
        )
        excess = f"{len(sample.ids)} tokens, over {bound}"
        if policy == "error":
            raise MotleyError(f"{place}: {excess}. Raise data.max_length, or set data.too_long to truncate")
        if policy is None and not asked:
            raise BadSample("longer than the context", f"{excess}; data.max_length would cut it")
        cut = replace(sample, answers=[]) if policy == "skip" else sample.cut(limit)
        counts[notes.LOST_TOKENS] += sample.supervised - cut.supervised
        if not cut.supervised:
            raise BadSample(notes.TOO_LONG if policy == "skip" else notes.CUT_AWAY, excess)
        counts[notes.TRUNCATED] += 1
        return [replace(cut, truncated=True)]


def _cure(bad: BadSample) -> str:
    if bad.reason == AMBIGUOUS:  # its message has the cure
        return ""
    missing = bad.reason.startswith("missing")
    mend = "Paths are relative to the data file or to data.media_root; mend it" if missing else "Mend it"
    return f". {mend}, or set data.on_bad_sample to skip"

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
from motley.data.media.locations import is_path, parts_of, stamp
from motley.data.problems import BadSample, caught
from motley.data.rows.ambiguity import AMBIGUOUS
from motley.data.rows.media import MediaFiles
from motley.data.rows.reader import read_row
from motley.data.rows.schema import RowSchema
from motley.data.sample import Item, Sample
from motley.data.sample_builder import SampleBuilder
from motley.data.text.chat import Tokens
from motley.errors import MotleyError
from motley.recipe import Data
from motley.recipe.schema import DEFAULT_TEXT_LENGTH

WATCHED_MEDIA = 10_000  # files that are looked at before an index is used again; others are checked as they are read
ITEM = pa.struct(
    {
        **dict.fromkeys(("encoder", "position", "rows", "medium", "frame_count", "piece", "time"), pa.int32()),
        **dict.fromkeys(("width", "height", "start", "file_frames", "checksum"), pa.int64()),
        "location": pa.large_string(),
        "kind": pa.string(),
        "wide": pa.bool_(),
        "fps": pa.float64(),
        "presampled": pa.bool_(),
        "patches": pa.list_(pa.int32(), 2),
        "frames": pa.list_(pa.int32()),
    }
)
SCHEMA = pa.schema(
    {
        "row": pa.int64(),  # counted from 0 in its file; a row may give several samples, or none
        "place": pa.string(),
        "tokens": pa.int32(),
        "supervised": pa.int32(),
        "ids": pa.large_list(pa.int32()),
        "answers": pa.list_(pa.list_(pa.int32(), 2)),
        "items": pa.list_(ITEM),
        "truncated": pa.bool_(),
        "plain": pa.bool_(),
        "rejected_start": pa.int32(),
        "values": pa.map_(pa.string(), pa.list_(pa.float32())),
        "digest": pa.int64(),
        "content_digest": pa.int64(),
    }
)


@dataclass
class Findings:
    """What indexing met in one file, beside the samples that it kept."""

    counts: dict[str, int] = field(default_factory=dict)  # of `notes`, kinds of media, and placeholders
    skipped: list[tuple[int, str, str, str]] = field(default_factory=list)  # row, place, reason, message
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
        """How many samples were skipped for a fault, and not for their length or for having no answer."""
        return sum(count for reason, count in self.reasons().items() if reason not in notes.HARMLESS)

    def reasons(self) -> Counter[str]:
        return Counter(reason for _, _, reason, _ in self.skipped)


@dataclass(frozen=True)
class RowSource:
    """A data file, and how to read it."""

    path: Path
    schema: RowSchema
    media_root: Path
    encoding: str | None = None


class ThoughtFound(Exception):
    """A sample has a thought, in data that was being indexed on the assumption that none has."""


@dataclass(frozen=True)
class Recorder:
    """Turns rows into records of the index."""

    builder: SampleBuilder
    settings: Data
    context: int | None = None  # the most tokens that the model is made for
    text_length: int = DEFAULT_TEXT_LENGTH  # of a sample of plain text, where the settings name none
    assumes_no_thoughts: bool = False

    def __call__(self, source: RowSource, rows: Sequence[Row], first: int) -> tuple[pa.RecordBatch, Findings]:
        """`first` is the first row's number in its file."""
        return _Recording(self, source).of(rows, first)


class _Recording:
    """The work on one chunk of a file's rows."""

    def __init__(self, recorder: Recorder, source: RowSource) -> None:
        self.recorder = recorder
        self.builder = recorder.builder
        self.settings = recorder.settings
        self.source = source
        self.findings = Findings()
        self.counts = Counter[str]()
        self.files = MediaFiles(
            kind_of=partial(self.builder.kind_of, media_root=source.media_root),
            exists=lambda reference: os.path.exists(os.path.join(source.media_root, reference)),
            is_image=partial(self.builder.is_image, media_root=source.media_root),
        )

    def of(self, rows: Sequence[Row], first: int) -> tuple[pa.RecordBatch, Findings]:
        """Reads all rows and then tokenizes them all. Faults are dealt with last, to keep the file's order."""
        read = [(number, row.place, result) for number, row in enumerate(rows, first) for result in self._read(row)]
        conversations = [result for _, _, result in read if isinstance(result, Conversation)]
        encoded = iter(self.builder.chat.encode_all(conversations, prompt=self.source.schema.as_prompts))
        records = []
        for number, place, result in read:
            made: list[dict[str, Any]] | BadSample
            if isinstance(result, BadSample):
                made = result
            else:
                made = caught(self._records, result, next(encoded), number, place)
            if not isinstance(made, BadSample):
                records += made
            elif not self.findings.unread_keys:  # those are refused together, and may be the cause of this fault
                self._skip(made, number, place)
        return pa.RecordBatch.from_pylist(records, SCHEMA), replace(self.findings, counts=dict(self.counts))

    def _read(self, row: Row) -> Sequence[Conversation | BadSample]:
        self.counts[notes.ROWS] += 1
        if isinstance(row.value, BadSample):
            return [row.value]
        try:
            conversations, row_notes, unread_keys = read_row(row.value, self.source.schema, self.files)
            if unread_keys:
                for key in sorted(unread_keys):
                    self.findings.unread_keys.setdefault(key, row.place)
                return []
            for conversation in conversations:
                self.builder.check_encoders(conversation)
                row_notes += self._notes_on(conversation)
        except BadSample as bad:
            return [bad]
        for note in row_notes:
            self.counts[note] += 1
        return conversations

    def _notes_on(self, conversation: Conversation) -> list[str]:
        renderer = self.builder.chat.renderer
        sides = filter(None, (conversation, conversation.rejected))
        if self.recorder.assumes_no_thoughts and any(map(renderer.has_thought, sides)):
            raise ThoughtFound
        noted = conversation.spelled_placeholders()
        last = conversation.turns[-1]
        if last.supervised and not any(last.parts) and not last.calls and not last.thought:
            noted.append(notes.EMPTY)
        if self.settings.special_tokens is None and (conversation.plain or conversation.paired):
            if renderer.is_rendered(conversation):
                noted.append(notes.RENDERED)
            elif renderer.marks.eos and last.text().rstrip().endswith(renderer.marks.eos):
                noted.append(notes.ENDED)
        return noted

    def _records(
        self, conversation: Conversation, tokens: Tokens | BadSample, row: int, place: str
    ) -> list[dict[str, Any]]:
        if isinstance(tokens, BadSample):
            raise tokens
        samples = self._samples(conversation, tokens, place)
        if conversation.rejected:
            (rejected,) = self._samples(conversation, self.builder.chat.encode(conversation.rejected), place)
            samples = [samples[0].paired_with(rejected)]
        for note in tokens.notes:
            self.counts[note] += 1
        for sample in samples:
            self._count(sample)
        return [record_of(sample, row, place, self.source.media_root, conversation.texts()) for sample in samples]

    def _samples(self, conversation: Conversation, tokens: Tokens, place: str) -> list[Sample]:
        sample = self.builder.from_tokens(tokens, self.source.media_root)
        if conversation.values:
            sample = sample.with_values(conversation.values)
        return [self._whole_prompt(sample)] if self.source.schema.as_prompts else self._fitted(sample, place)

    def _whole_prompt(self, sample: Sample) -> Sample:
        """A prompt is never cut, since its end is what asks for the answer."""
        context = self.recorder.context
        if not sample.ids:
            raise BadSample("no prompt", "its text is empty")
        if context and len(sample.ids) >= context:
            detail = f"{len(sample.ids)} tokens leave no room for an answer in the model's context of {context}"
            raise BadSample("longer than the context", detail)
        return sample

    def _fitted(self, sample: Sample, place: str) -> list[Sample]:
        """Brings a sample within its limit. Plain text is split, and a chat is cut only if the settings ask for it."""
        if not sample.supervised:
            raise BadSample(notes.UNSUPERVISED, "it has no answer to learn")
        max_length = self.settings.max_length
        policy = self.settings.too_long
        limit = max_length or (self.recorder.text_length if sample.plain else self.recorder.context)
        if limit is None or len(sample.ids) <= limit:
            return [sample]
        if sample.plain and not sample.values and policy in (None, "truncate"):
            return [piece for piece in sample.split(limit) if piece.supervised]

        side = "one side of the pair has " if self.source.schema.pairs else ""
        excess = f"{side}{len(sample.ids)} tokens, over {self._named_limit(limit, sample)}"
        if policy == "error":
            cure = "Raise data.max_length, or set data.too_long to truncate"
            raise MotleyError(f"{self.source.path}, {place}: {excess}. {cure}")
        if policy is None and not max_length:
            raise BadSample("longer than the context", f"{excess}; data.max_length would cut it")
        if policy == "skip":
            self.counts[notes.LOST_TOKENS] += sample.supervised
            raise BadSample(notes.TOO_LONG, excess)
        cut = sample.cut(limit)
        self.counts[notes.LOST_TOKENS] += sample.supervised - cut.supervised
        if not cut.supervised:
            raise BadSample(notes.CUT_AWAY, excess)
        return [replace(cut, truncated=True)]

    def _named_limit(self, limit: int, sample: Sample) -> str:
        if self.settings.max_length:
            return f"data.max_length {limit}"
        return str(limit) if sample.plain else f"the model's context of {limit}"

    def _skip(self, bad: BadSample, row: int, place: str) -> None:
        if self.settings.on_bad_sample == "error" and bad.reason not in notes.HARMLESS:
            raise MotleyError(f"{self.source.path}, {place}: {bad}{_cure(bad)}") from None
        self.findings.skipped.append((row, place, bad.reason, str(bad)))
        if bad.location and is_path(bad.location):
            self.findings.faulty[bad.location] = stamp(bad.location)

    def _count(self, sample: Sample) -> None:
        """Counts the sample's media, and notes their files."""
        if sample.truncated:
            self.counts[notes.TRUNCATED] += 1
        if sample.items:
            self.counts.update(items[0].kind for items in sample.media())
            self.counts[notes.WIDE] += any(item.wide for item in sample.items)
            locations = (part for items in sample.media() for part in parts_of(items[0].location))
            paths = filter(is_path, locations)
            self.findings.watched |= {path: stamp(path) for path in paths}


def record_of(sample: Sample, row: int, place: str, media_root: Path, texts: Sequence[str] = ()) -> dict[str, Any]:
    """A row of the table. `texts` are those that the sample was made of."""
    return {
        **vars(sample),
        "tokens": len(sample.ids),
        "supervised": sample.supervised,
        "items": list(map(_stored_item, sample.items)),
        "values": list(sample.values.items()),
        "row": row,
        "place": place,
        "digest": sample.digest(media_root),
        "content_digest": sample.content_digest(texts, media_root),
    }


def _stored_item(item: Item) -> dict[str, Any]:
    """Only a medium's first piece stores the location, which may hold a whole file or a long list of frames."""
    return item._asdict() | {"location": None if item.piece else item.location}


def _cure(bad: BadSample) -> str:
    if bad.reason == AMBIGUOUS:  # its message has the cure
        return ""
    skip = "or set data.on_bad_sample to skip"
    if bad.reason.startswith("missing"):
        return f". Paths are relative to the data file or to data.media_root; mend it, {skip}"
    return f". Mend it, {skip}"

"""Show samples as the model sees them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from motley import plugins
from motley import recipe as recipes
from motley.data.conversation import PLACEHOLDERS
from motley.data.sample import Sample, span_of
from motley.data.text.chat import Chat
from motley.data.text.history import Span
from motley.engine.checkpoint.continuation import Continuation
from motley.engine.input.datasets import data_files, index_data
from motley.engine.input.summary import Summary, summarise
from motley.engine.logging.reporter import Reporter
from motley.errors import MotleyError
from motley.models.assembly import assemble
from motley.recipe import RecipeLike


class Segment(NamedTuple):
    """A stretch of a sample whose tokens are all of one kind."""

    kind: str  # context, supervised, image, video or audio
    text: str
    tokens: int
    special: tuple[Span, ...] = ()  # where `text` has special tokens
    spelled: tuple[Span, ...] = ()  # where it only looks like one


@dataclass(frozen=True)
class View:
    """One sample, decoded."""

    place: str  # its file and row
    segments: tuple[Segment, ...]

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)

    @property
    def supervised(self) -> list[str]:
        return [segment.text for segment in self.segments if segment.kind == "supervised"]

    @property
    def media(self) -> list[dict[str, Any]]:
        media = (segment for segment in self.segments if segment.kind in PLACEHOLDERS)
        return [{"kind": segment.kind, "tokens": segment.tokens} for segment in media]

    @property
    def spelled(self) -> list[Span]:
        """Where `text` looks like a special token, but is ordinary tokens."""
        spans = []
        offset = 0
        for segment in self.segments:
            spans += [(offset + start, offset + stop) for start, stop in segment.spelled]
            offset += len(segment.text)
        return spans


class Inspection(Iterator[View]):
    """The result of `motley.inspect`. It yields the samples, and `summary()` gives the figures of the whole split."""

    def __init__(self, views: Iterator[View], summary: Callable[[], Summary]) -> None:
        self._views = views
        self.summary = summary

    def __next__(self) -> View:
        return next(self._views)


def inspect(
    recipe: RecipeLike,
    overrides: Iterable[str] = (),
    *,
    split: str = "train",
    limit: int | None = None,
    reporter: Reporter | None = None,
) -> Inspection:
    """Returns the samples in the files' order, decoded from the very tokens that training reads."""
    loaded = recipes.load(recipe, overrides)
    plugins.load(loaded.plugins)
    if split not in ("train", "eval") or not getattr(loaded.data, split):
        raise MotleyError(f"--split: the recipe has no data.{split}")
    continuation = Continuation.of(loaded)  # a run that is under way keeps its date, revisions and defaults
    files = data_files(continuation.recipe, [split])
    assembly = assemble(continuation.recipe, continuation.pinned)
    indexes, builder = index_data(assembly, files, reporter or Reporter(), summarised=True)
    index = indexes[split]
    numbers = range(len(index))[:limit]
    views = (View(index.place(number), _segments_of_sample(index.sample(number), builder.chat)) for number in numbers)
    return Inspection(views, lambda: summarise(index, assembly))


def _segments_of_sample(sample: Sample, chat: Chat) -> tuple[Segment, ...]:
    """A pair's chosen side, and then its rejected one."""
    return tuple(segment for sequence in sample.sequences() for segment in _segments(sequence, chat))


def _segments(sample: Sample, chat: Chat) -> Iterator[Segment]:
    media_kinds = {span_of(items): items[0].kind for items in sample.media()}
    answers = set(sample.answers)
    edges = {0, len(sample.ids)}.union(*media_kinds, *answers)
    for start, stop in pairwise(sorted(edges)):
        if kind := media_kinds.get((start, stop)):
            yield Segment(kind, PLACEHOLDERS[kind], stop - start)
        else:
            kind = "supervised" if (start, stop) in answers else "context"
            yield _text_segment(kind, sample.ids[start:stop], start > 0, chat)


def _text_segment(kind: str, ids: list[int], continued: bool, chat: Chat) -> Segment:
    """Decodes special tokens and the text between them separately, so that each special token's place is known."""
    text = ""
    special: list[Span] = []
    spelled: list[Span] = []
    for is_special, tokens in groupby(ids, lambda token: token in chat.special_ids):
        piece = chat.decode(list(tokens), continued or bool(text))
        spans = special if is_special else spelled
        for mark in chat.marks.any.finditer(piece):
            spans.append((len(text) + mark.start(), len(text) + mark.end()))
        text += piece
    return Segment(kind, text, len(ids), tuple(special), tuple(spelled))

"""Samples as the model sees them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

from motley import plugins
from motley import recipe as recipes
from motley.data.conversation import PLACEHOLDERS
from motley.data.sample import Sample, span_of
from motley.data.text.chat import Chat
from motley.data.text.history import Span
from motley.engine.input.datasets import data_files, index_data
from motley.engine.input.summary import Summary, summarise
from motley.engine.logging.reporter import Reporter
from motley.errors import MotleyError
from motley.models.assembly import assemble
from motley.recipe import RecipeLike


class Segment(NamedTuple):
    kind: str  # context, supervised, image or audio
    text: str
    tokens: int
    special: tuple[Span, ...] = ()  # in its text: the special tokens
    spelled: tuple[Span, ...] = ()  # and the text that only looks like one


@dataclass(frozen=True)
class View:
    place: str
    segments: tuple[Segment, ...]

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)

    @property
    def supervised(self) -> list[str]:
        return [segment.text for segment in self.segments if segment.kind == "supervised"]

    @property
    def media(self) -> list[dict[str, Any]]:
        return [{"kind": own.kind, "tokens": own.tokens} for own in self.segments if own.kind in PLACEHOLDERS]

    @property
    def spelled(self) -> list[Span]:
        """Where `text` looks like a special token, but is ordinary tokens."""
        starts = accumulate((len(segment.text) for segment in self.segments), initial=0)
        return [
            (at + a, at + b) for at, segment in zip(starts, self.segments, strict=False) for a, b in segment.spelled
        ]


class Inspection(Iterator[View]):
    def __init__(self, views: Iterator[View], summary: Callable[[], Summary]) -> None:
        self._views, self.summary = views, summary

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
    """In the files' order, decoded from the very tokens that training reads."""
    loaded = recipes.load(recipe, overrides)
    plugins.load(loaded.plugins)
    if split not in ("train", "eval") or not getattr(loaded.data, split):
        raise MotleyError(f"--split: the recipe has no data.{split}")
    files, assembly = data_files(loaded, [split]), assemble(loaded)
    indexes, builder = index_data(assembly, files, reporter or Reporter(), summarised=True)
    index = indexes[split]
    numbers = range(len(index))[:limit]
    views = (View(index.place(number), tuple(_segments(index.sample(number), builder.chat))) for number in numbers)
    return Inspection(views, lambda: summarise(index, assembly))


def _segments(sample: Sample, chat: Chat) -> Iterator[Segment]:
    kinds = {span_of(items): items[0].kind for items in sample.media()}
    answers = set(sample.answers)
    edges = {0, len(sample.ids), *(edge for span in (*kinds, *sample.answers) for edge in span)}
    for start, stop in pairwise(sorted(edges)):
        if kind := kinds.get((start, stop)):
            yield Segment(kind, PLACEHOLDERS[kind], stop - start)
        else:
            kind = "supervised" if (start, stop) in answers else "context"
            yield _text_segment(kind, sample.ids[start:stop], start > 0, chat)


def _text_segment(kind: str, ids: list[int], continued: bool, chat: Chat) -> Segment:
    """Decoded run by run, so that each special token's place is known."""
    text, special, spelled = "", list[Span](), list[Span]()
    for is_special, run in groupby(ids, chat.special_ids.__contains__):
        piece = chat.decode(list(run), continued or bool(text))
        found = ((len(text) + mark.start(), len(text) + mark.end()) for mark in chat.marks.any.finditer(piece))
        (special if is_special else spelled).extend(found)
        text += piece
    return Segment(kind, text, len(ids), tuple(special), tuple(spelled))

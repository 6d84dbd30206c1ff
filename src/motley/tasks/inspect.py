"""Samples as the model sees them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from motley import recipe as recipes
from motley.data.chat import Chat
from motley.data.conversation import PLACEHOLDERS
from motley.data.sample import Sample, span_of
from motley.engine.report import Reporter
from motley.errors import MotleyError
from motley.models.assembly import assemble
from motley.recipe import RecipeLike
from motley.tasks.datasets import build_indexes, data_files, sampler_of
from motley.tasks.summary import Summary, summarise


class Segment(NamedTuple):
    kind: str  # context, supervised, image or audio
    text: str
    tokens: int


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
        return [{"kind": kind, "tokens": tokens} for kind, _, tokens in self.segments if kind in PLACEHOLDERS]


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
    if split not in ("train", "eval") or not getattr(loaded.data, split):
        raise MotleyError(f"--split: the recipe has no data.{split}")
    files, assembly = data_files(loaded, [split]), assemble(loaded)
    sampler = sampler_of(assembly, loaded.data.chat_template)
    index = build_indexes(assembly, sampler, files, reporter or Reporter())[split]
    numbers = range(len(index))[:limit]
    views = (View(index.place(number), tuple(_segments(index.sample(number), sampler.chat))) for number in numbers)
    return Inspection(views, lambda: summarise(index, assembly))


def _segments(sample: Sample, chat: Chat) -> Iterator[Segment]:
    kinds = {span_of(items): items[0].kind for items in sample.media()}
    answers = set(sample.answers)
    edges = {0, len(sample.ids), *(edge for span in (*kinds, *sample.answers) for edge in span)}
    for start, stop in pairwise(sorted(edges)):
        if kind := kinds.get((start, stop)):
            yield Segment(kind, PLACEHOLDERS[kind], stop - start)
        else:
            text = chat.decode(sample.ids[start:stop], continued=start > 0)
            yield Segment("supervised" if (start, stop) in answers else "context", text, stop - start)

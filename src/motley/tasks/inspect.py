"""Samples as the model sees them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from motley import recipe as recipes
from motley.data.chat import Chat
from motley.data.conversation import PLACEHOLDER
from motley.data.sample import Sample
from motley.engine.report import Reporter
from motley.errors import MotleyError
from motley.models.assembly import assemble
from motley.recipe import RecipeLike
from motley.tasks.prepare import build_indexes, data_files, sampler_of


class Segment(NamedTuple):
    kind: Literal["context", "supervised", "image"]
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
        return [
            {"kind": segment.kind, "tokens": segment.tokens} for segment in self.segments if segment.kind == "image"
        ]


def inspect(
    recipe: RecipeLike,
    overrides: Iterable[str] = (),
    *,
    split: str = "train",
    limit: int | None = None,
    reporter: Reporter | None = None,
) -> Iterator[View]:
    """In the files' order, decoded from the very tokens that training reads."""
    loaded = recipes.load(recipe, overrides)
    if split not in ("train", "eval") or not getattr(loaded.data, split):
        raise MotleyError(f"--split: the recipe has no data.{split}")
    files, assembly = data_files(loaded, [split]), assemble(loaded)
    sampler = sampler_of(assembly, loaded.data.chat_template)
    index = build_indexes(assembly, sampler, files, reporter or Reporter())[split]
    numbers = range(len(index))[:limit]
    return (View(index.place(number), tuple(_segments(index.sample(number), sampler.chat))) for number in numbers)


def _segments(sample: Sample, chat: Chat) -> Iterator[Segment]:
    images: dict[int, int] = {}  # from start to stop, over all encoders' rows
    for item in sample.items:
        start = item.position if item.encoder == 0 else next(reversed(images))
        images[start] = item.position + item.rows
    answers = dict(sample.answers)
    edges = {0, len(sample.ids), *images, *images.values(), *answers, *answers.values()}
    for start, stop in pairwise(sorted(edges)):
        if start in images:
            yield Segment("image", PLACEHOLDER, stop - start)
        else:
            text = chat.decode(sample.ids[start:stop], continued=start > 0)
            yield Segment("supervised" if start in answers else "context", text, stop - start)

"""A sample as the model sees it: tokens, with room for the features of its media, cut to length."""

import hashlib
import os
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from motley.data.media.locations import is_path, portable
from motley.data.media.modalities import MODALITIES
from motley.data.media.modality import IMAGE, Header
from motley.data.problems import BadSample
from motley.data.text.history import Span
from motley.schedule.media_layout import Patches


class Item(NamedTuple):
    """One piece of a medium for one encoder: a run of the sample's tokens that features take."""

    encoder: int  # its number in the recipe
    position: int  # of its first token in the sample
    rows: int  # the tokens that its features take
    width: int  # see `Header`, as for all fields that it has too
    height: int
    location: str
    kind: str = IMAGE
    medium: int = 0  # which of the sample's media it belongs to
    start: int = 0
    file_frames: int = 0
    checksum: int = 0  # see `slice_checksum`
    wide: bool = False
    frame_count: int = 0
    fps: float = 0.0
    presampled: bool = False
    piece: int = 0  # which of the medium's pieces for this encoder it is
    patches: Patches = (0, 0)  # see `Piece`, as for the next two
    frames: tuple[int, ...] = ()
    time: int = 0

    @property
    def header(self) -> Header:
        return Header(*(getattr(self, name) for name in Header._fields))


class Medium(NamedTuple):
    """The tokens from a medium's first feature to its last, with the items whose positions count from there."""

    ids: list[int]
    items: list[Item]

    @property
    def kind(self) -> str:
        return self.items[0].kind


@dataclass(frozen=True)
class Sample:
    ids: list[int]  # 0 where features go
    answers: list[Span]  # the supervised tokens
    items: list[Item]
    truncated: bool = False
    plain: bool = False  # a text that is no chat
    # A pair is two sequences end to end. Both have the `items`, whose positions count from each one's start.
    rejected_start: int = 0
    values: Mapping[str, ArrayLike] = field(default_factory=dict, compare=False)  # see `with_values`

    @property
    def supervised(self) -> int:
        return sum(stop - start for start, stop in self.answers)

    def with_values(self, values: Mapping[str, ArrayLike]) -> "Sample":
        """The sample with these numbers for an objective. Each is one for all supervised tokens, or one for each."""
        by_token = {}
        for name, given in values.items():
            numbers = np.asarray(given, dtype=np.float32)
            if numbers.shape not in ((), (self.supervised,)):
                detail = f"`{name}` has {numbers.size}, but the sample has {self.supervised} supervised tokens"
                raise BadSample("wrong count of numbers", detail)
            if not np.isfinite(numbers).all():
                raise BadSample("not a number", f"`{name}` is not finite")
            by_token[name] = np.full(self.supervised, numbers)
        return replace(self, values=by_token)

    def paired_with(self, rejected: "Sample") -> "Sample":
        if rejected.items != self.items:
            raise BadSample("not a pair", "its two sides have different media, or have them in different places")
        return replace(
            self,
            ids=self.ids + rejected.ids,
            answers=self.answers + _shifted(rejected.answers, len(self.ids)),
            truncated=self.truncated or rejected.truncated,
            rejected_start=len(self.ids),
            values={name: np.append(values, rejected.values[name]) for name, values in self.values.items()},
        )

    def sequences(self) -> list["Sample"]:
        """The sample itself, or the two sides of a pair. Those have no `values`."""
        if not self.rejected_start:
            return [self]
        bounds = (0, self.rejected_start), (self.rejected_start, len(self.ids))
        return [
            Sample(
                self.ids[start:stop], _shifted(self._answers_within(start, stop), -start), self.items, self.truncated
            )
            for start, stop in bounds
        ]

    def supervised_ids(self) -> list[int]:
        return [token for start, stop in self.answers for token in self.ids[start:stop]]

    def media(self) -> list[list[Item]]:
        """The items of each medium."""
        return [list(items) for _, items in groupby(self.items, key=lambda item: item.medium)]

    def digest(self, media_root: Path) -> int:
        """A hash that stays the same wherever the data is moved. Runs store it, so its inputs must never change."""
        root = os.path.join(media_root, "") if self.items else ""
        items = []
        for item in self.items:
            described = (item.position, item.rows, "" if item.piece else portable(item.location, root))
            stretch = (item.start, item.width, *item.frames) if MODALITIES[item.kind].is_timed else ()
            items.append(described + stretch)
        digest = hashlib.blake2b(array("i", self.ids), digest_size=8)
        digest.update(ascii((self.answers, items)).encode())
        for values in self.values.values():
            digest.update(np.asarray(values).tobytes())
        return int.from_bytes(digest.digest(), signed=True)

    def content_digest(self, texts: Sequence[str], media_root: Path) -> int:
        """A hash of its row's `texts`, its media and its supervised tokens: what models with one vocabulary share."""
        root = os.path.join(media_root, "") if self.items else ""
        media = [_identity(items[0], root) for items in self.media()]
        digest = hashlib.blake2b(array("i", self.supervised_ids()), digest_size=8)
        digest.update("\0".join([*texts, ascii(media)]).encode(errors="surrogatepass"))
        return int.from_bytes(digest.digest(), signed=True)

    def cut(self, length: int) -> "Sample":
        """The first `length` tokens, or fewer if that would end inside a medium."""
        for start, stop in map(span_of, self.media()):
            if stop > length:
                length = min(length, start)
        items = [item for item in self.items if item.position < length]
        cut = replace(self, ids=self.ids[:length], answers=self._answers_within(0, length), items=items)
        return replace(cut, values={name: np.asarray(values)[: cut.supervised] for name, values in self.values.items()})

    def split(self, length: int) -> Iterator["Sample"]:
        """Consecutive samples of at most `length` tokens, in which every token is learnt once.

        Nothing predicts a sample's first token, so each begins with the last token of the one before, or with a medium.
        """
        media = self.media()
        media_starts = [items[0].position for items in media]
        start = 0
        while True:
            stop = start + length
            inside = media[bisect_left(media_starts, start) : bisect_left(media_starts, stop)]
            ends_in_medium = stop < len(self.ids) and bool(inside) and span_of(inside[-1])[1] >= stop
            if ends_in_medium:
                stop = inside.pop()[0].position
            if stop <= start:
                raise BadSample("medium too long", f"one takes {length:,} tokens or more; raise data.max_length")
            yield self._stretch(start, stop, inside)
            if stop >= len(self.ids):
                return
            start = stop if ends_in_medium else stop - 1

    def _stretch(self, start: int, stop: int, media: list[list[Item]]) -> "Sample":
        """These tokens and their media, as a sample of their own."""
        answers = _shifted(self._answers_within(start + 1, stop), -start)
        items = [
            item._replace(position=item.position - start, medium=number)
            for number, medium_items in enumerate(media)
            for item in medium_items
        ]
        return replace(self, ids=self.ids[start:stop], answers=answers, items=items)

    def _answers_within(self, start: int, stop: int) -> list[Span]:
        """The answers, clipped to these tokens."""
        first = bisect_right(self.answers, start, key=itemgetter(1))
        last = bisect_left(self.answers, stop, key=itemgetter(0))
        clipped = ((max(begin, start), min(end, stop)) for begin, end in self.answers[first:last])
        return [(begin, end) for begin, end in clipped if begin < end]

    def extracted_media(self) -> list[Medium]:
        """Each medium apart from the sample, as `with_media` takes it."""
        media = []
        for items in self.media():
            start, stop = span_of(items)
            media.append(
                Medium(self.ids[start:stop], [item._replace(position=item.position - start) for item in items])
            )
        return media

    def with_media(self, media: Sequence[Medium], places: Sequence[Span] | None = None) -> "Sample":
        """The sample with other media in place of its own, or in `places`. Media are never supervised."""
        ids: list[int] = []
        items: list[Item] = []
        answers: list[Span] = []

        def copy_text(start: int, stop: int) -> None:
            answers.extend(_shifted(self._answers_within(start, stop), len(ids) - start))
            ids.extend(self.ids[start:stop])

        copied = 0
        places = places or [span_of(medium_items) for medium_items in self.media()]
        for number, ((start, stop), medium) in enumerate(zip(places, media, strict=True)):
            copy_text(copied, start)
            items.extend(item._replace(position=len(ids) + item.position, medium=number) for item in medium.items)
            ids.extend(medium.ids)
            copied = stop
        copy_text(copied, len(self.ids))
        return replace(self, ids=ids, answers=answers, items=items)


def span_of(items: list[Item]) -> Span:
    """The tokens that one medium's items take."""
    return items[0].position, items[-1].position + items[-1].rows


def _identity(item: Item, root: str) -> tuple[object, ...]:
    """What tells a medium from others without reading it, wherever the data lies and whichever model takes it."""
    size = os.path.getsize(item.location) if is_path(item.location) and os.path.isfile(item.location) else 0
    return portable(item.location, root), size, item.checksum, item.width, item.height, item.start


def _shifted(spans: list[Span], distance: int) -> list[Span]:
    return [(start + distance, stop + distance) for start, stop in spans]

"""A sample as the model sees it: tokens, with room for the features of its media, cut to length."""

import hashlib
import os
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from motley.data.conversation import Conversation, Media
from motley.data.media.locations import MEDIA_ENDINGS, locate, portable, slice_checksum
from motley.data.media.modalities import MODALITIES
from motley.data.media.modality import IMAGE, Header
from motley.data.problems import BadSample
from motley.data.text.chat import Chat, Tokens
from motley.data.text.history import Span


class EncoderInfo(NamedTuple):
    """All that data knows of an encoder."""

    kind: str
    rows: Callable[[int, int], int]  # from an item's size to the tokens that it takes
    settings: str = ""  # whatever `rows` depends on


class Item(NamedTuple):
    """One image or clip for one encoder. With several encoders of its kind, its items follow each other."""

    encoder: int  # its number in the recipe
    position: int  # of its first token in the sample
    rows: int  # the tokens that its features take
    width: int  # see `Header`
    height: int
    location: str
    kind: str = IMAGE
    medium: int = 0  # which of the sample's images and clips it is
    start: int = 0  # a clip's first frame in its file
    file_frames: int = 0  # of a clip's whole file
    checksum: int = 0  # see `slice_checksum`
    wide: bool = False  # an image of floats or 32-bit integers

    @property
    def header(self) -> Header:
        return Header(self.width, self.height, self.start, self.file_frames, self.wide)


@dataclass(frozen=True)
class Sample:
    ids: list[int]  # 0 where features go
    answers: list[Span]  # the supervised tokens
    items: list[Item]
    truncated: bool = False
    plain: bool = False  # a text that is no chat

    @property
    def supervised(self) -> int:
        return sum(stop - start for start, stop in self.answers)

    def media(self) -> list[list[Item]]:
        """The items of each image or clip."""
        return [list(items) for _, items in groupby(self.items, key=lambda item: item.medium)]

    def digest(self, media_root: Path) -> int:
        """A hash that stays the same wherever the data is moved. Runs store it, so its inputs must never change."""
        root = os.path.join(media_root, "") if self.items else ""
        items = []
        for item in self.items:
            described = (item.position, item.rows, portable(item.location, root))
            stretch = (item.start, item.width) if MODALITIES[item.kind].is_timed else ()
            items.append(described + stretch)
        digest = hashlib.blake2b(array("i", self.ids), digest_size=8)
        digest.update(ascii((self.answers, items)).encode())
        return int.from_bytes(digest.digest(), signed=True)

    def cut(self, length: int) -> "Sample":
        """The first `length` tokens, or fewer if that would end inside an image or a clip."""
        for start, stop in map(span_of, self.media()):
            if stop > length:
                length = min(length, start)
        items = [item for item in self.items if item.position < length]
        return replace(self, ids=self.ids[:length], answers=self._answers_within(0, length), items=items)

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

    def with_media(self, media: Sequence[list[Item]], places: Sequence[Span] | None = None) -> "Sample":
        """The sample with other media in place of its own, or in `places`. Media are never supervised."""
        ids: list[int] = []
        items: list[Item] = []
        answers: list[Span] = []

        def copy_text(start: int, stop: int) -> None:
            answers.extend(_shifted(self._answers_within(start, stop), len(ids) - start))
            ids.extend(self.ids[start:stop])

        copied = 0
        places = places or [span_of(medium_items) for medium_items in self.media()]
        for number, ((start, stop), medium_items) in enumerate(zip(places, media, strict=True)):
            copy_text(copied, start)
            for item in medium_items:
                items.append(item._replace(position=len(ids), medium=number))
                ids.extend([0] * item.rows)
            copied = stop
        copy_text(copied, len(self.ids))
        return replace(self, ids=ids, answers=answers, items=items)


def span_of(items: list[Item]) -> Span:
    """The tokens that one medium's items take."""
    return items[0].position, items[-1].position + items[-1].rows


def _shifted(spans: list[Span], distance: int) -> list[Span]:
    return [(start + distance, stop + distance) for start, stop in spans]


@dataclass(frozen=True)
class SampleBuilder:
    """Turns conversations into samples."""

    chat: Chat
    encoders: tuple[EncoderInfo, ...]  # in the recipe's order
    vocabulary: int  # the model's count of embeddings
    downloads: Path | None = None  # where media from the web are kept, if they may be fetched

    def sample(self, conversation: Conversation, media_root: Path, prompt: bool = False) -> Sample:
        """With `prompt`, the sample ends where the assistant is to speak."""
        self.check_encoders(conversation)
        return self.from_tokens(self.chat.encode(conversation, prompt), media_root)

    def check_encoders(self, conversation: Conversation) -> None:
        """Refuses media without an encoder. This comes before tokenizing, since they have no token either."""
        for medium in conversation.media():
            if all(encoder.kind != medium.kind for encoder in self.encoders):
                what = MODALITIES[medium.kind].description
                raise BadSample("no encoder", f"it has {what}, but the recipe has no encoders.{medium.kind}")

    def from_tokens(self, tokens: Tokens, media_root: Path) -> Sample:
        """Reads the headers of the media, and widens each one's token to the room that its features take."""
        answers = [(max(start, 1), stop) for start, stop in tokens.answers if max(start, 1) < stop]  # none predicts 0
        sample = Sample(tokens.ids, answers, [], plain=tokens.conversation.plain)
        if tokens.media:
            media = [self._items(medium, media_root) for medium in tokens.conversation.media()]
            # A template may move a turn's images to its front, but keeps the order within each kind.
            queues = {kind: iter([items for items in media if items[0].kind == kind]) for kind in set(tokens.kinds)}
            in_order = [next(queues[kind]) for kind in tokens.kinds]
            sample = sample.with_media(in_order, [(position, position + 1) for position in tokens.media])
        highest_id = max(sample.ids, default=0)
        if highest_id >= self.vocabulary:
            detail = f"{self.chat.decode([highest_id])!r} is token {highest_id}, but the model has {self.vocabulary}"
            raise BadSample("token without an embedding", detail)
        return sample

    def kind_of(self, reference: str, media_root: Path) -> str:
        """The kind of a file that may be of any. Its name is believed if the model has only that kind of encoder."""
        by_name = MEDIA_ENDINGS.get(reference.rpartition(".")[2].lower(), "")
        likeliest = by_name if by_name in MODALITIES else IMAGE
        if all(encoder.kind == likeliest for encoder in self.encoders):
            return likeliest
        for kind in dict.fromkeys([likeliest, *MODALITIES]):
            with suppress(BadSample):
                MODALITIES[kind].header(locate(reference, media_root, self.downloads))
                return kind
        return likeliest

    def _items(self, medium: Media, media_root: Path) -> list[Item]:
        """An item for each encoder of the medium's kind. `Sample.with_media` gives them their positions."""
        location = locate(medium.reference or "", media_root, self.downloads)
        header = MODALITIES[medium.kind].header(location, medium.offset, medium.duration)
        checksum = slice_checksum(location)
        return [
            Item(
                encoder=number,
                position=0,
                rows=encoder.rows(header.width, header.height),
                location=location,
                kind=medium.kind,
                checksum=checksum,
                **header._asdict(),
            )
            for number, encoder in enumerate(self.encoders)
            if encoder.kind == medium.kind
        ]

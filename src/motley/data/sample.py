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

from motley.data.conversation import AUDIO, IMAGE, Conversation, Media
from motley.data.media.audio import clip_size
from motley.data.media.images import image_header
from motley.data.media.locations import MEDIA_ENDINGS, locate, portable, slice_checksum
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

    encoder: int
    position: int
    rows: int
    width: int  # of a clip, its frames
    height: int  # of a clip, its frames a second
    location: str
    kind: str = IMAGE
    medium: int = 0  # which of the sample's images and clips it is
    start: int = 0  # a clip's first frame in its file
    file_frames: int = 0  # of a clip's whole file
    checksum: int = 0  # see `slice_checksum`
    wide: bool = False  # an image of floats or 32-bit integers


@dataclass(frozen=True)
class Sample:
    ids: list[int]  # 0 where features go
    answers: list[Span]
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
        """The same wherever the data is moved. Runs store it, so what goes into it must never change."""
        root = os.path.join(media_root, "") if self.items else ""
        items = [
            (item.position, item.rows, portable(item.location, root), *(item.start, item.width) * (item.kind == AUDIO))
            for item in self.items
        ]
        digest = hashlib.blake2b(array("i", self.ids), digest_size=8)
        digest.update(ascii((self.answers, items)).encode())
        return int.from_bytes(digest.digest(), signed=True)

    def cut(self, length: int) -> "Sample":
        """The first `length` tokens, or fewer if that would end inside an image or a clip."""
        length = min([length, *(start for start, stop in map(span_of, self.media()) if stop > length)])
        answers = [(start, min(stop, length)) for start, stop in self.answers if start < length]
        items = [item for item in self.items if item.position < length]
        return replace(self, ids=self.ids[:length], answers=answers, items=items)

    def split(self, length: int) -> Iterator["Sample"]:
        """Consecutive samples of at most `length` tokens, in which every token is learnt once.

        Nothing predicts a sample's first token, so each begins with the last token of the one before, or with a medium.
        """
        media = self.media()
        spans, start = list(map(span_of, media)), 0
        while True:
            stop = start + length
            first, last = (bisect_left(spans, edge, key=itemgetter(0)) for edge in (start, stop))
            ends_in_medium = stop < len(self.ids) and last > first and spans[last - 1][1] >= stop
            if ends_in_medium:
                last -= 1
                stop = spans[last][0]
            if stop <= start:
                raise BadSample("medium too long", f"one takes {length:,} tokens or more; raise data.max_length")
            yield self._stretch(start, stop, media[first:last])
            if stop >= len(self.ids):
                return
            start = stop if ends_in_medium else stop - 1

    def _stretch(self, start: int, stop: int, media: list[list[Item]]) -> "Sample":
        first = bisect_right(self.answers, start + 1, key=itemgetter(1))
        last = bisect_left(self.answers, stop, key=itemgetter(0))
        answers = [(max(a, start + 1) - start, min(b, stop) - start) for a, b in self.answers[first:last]]
        items = [
            item._replace(position=item.position - start, medium=number)
            for number, own in enumerate(media)
            for item in own
        ]
        return replace(self, ids=self.ids[start:stop], answers=[(a, b) for a, b in answers if a < b], items=items)

    def with_media(self, media: Sequence[list[Item]], places: Sequence[Span] | None = None) -> "Sample":
        """These in the places of its own media, or in `places`. They are never supervised."""
        ids, items, answers, at = list[int](), list[Item](), list[Span](), 0
        places = [*(places or map(span_of, self.media())), (len(self.ids), len(self.ids))]
        for number, ((start, stop), own) in enumerate(zip(places, [*media, []], strict=True)):
            moved = len(ids) - at
            first = bisect_right(self.answers, at, key=itemgetter(1))
            last = bisect_left(self.answers, start, key=itemgetter(0))
            answers += [(max(a, at) + moved, min(b, start) + moved) for a, b in self.answers[first:last]]
            ids += self.ids[at:start]
            for item in own:
                items.append(item._replace(position=len(ids), medium=number))
                ids += [0] * item.rows
            at = stop
        return replace(self, ids=ids, answers=[(start, stop) for start, stop in answers if start < stop], items=items)


def span_of(items: list[Item]) -> Span:
    return items[0].position, items[-1].position + items[-1].rows


@dataclass(frozen=True)
class SampleBuilder:
    """Turns conversations into samples."""

    chat: Chat
    encoders: tuple[EncoderInfo, ...]  # by encoder
    vocabulary: int
    downloads: Path | None = None  # where media from the web are kept, if they may be fetched

    def sample(self, conversation: Conversation, media_root: Path, prompt: bool = False) -> Sample:
        self.check(conversation)
        return self.with_tokens(self.chat.encode(conversation, prompt), media_root)

    def check(self, conversation: Conversation) -> None:
        """Before it is tokenized, since a model that does not hear has no token for a clip."""
        for medium in conversation.media():
            if all(encoder.kind != medium.kind for encoder in self.encoders):
                what = "an image" if medium.kind == IMAGE else "audio"
                raise BadSample("no encoder", f"it has {what}, but the recipe has no encoders.{medium.kind}")

    def with_tokens(self, tokens: Tokens, media_root: Path) -> Sample:
        conversation = tokens.conversation
        media = [self._items(medium, media_root) for medium in conversation.media()]
        if tokens.kinds != [items[0].kind for items in media]:  # a template may move a turn's images to its front
            queues = {kind: iter([items for items in media if items[0].kind == kind]) for kind in tokens.kinds}
            media = [next(queues[kind]) for kind in tokens.kinds]
        # Nothing predicts token 0.
        answers = [(max(start, 1), stop) for start, stop in tokens.answers if max(start, 1) < stop]
        bare = Sample(tokens.ids, answers, [], plain=conversation.plain)
        sample = bare.with_media(media, [(at, at + 1) for at in tokens.media]) if media else bare
        if (last := max(sample.ids, default=0)) >= self.vocabulary:
            detail = f"{self.chat.decode([last])!r} is token {last}, but the model has {self.vocabulary}"
            raise BadSample("token without an embedding", detail)
        return sample

    def kind_of(self, reference: str, media_root: Path) -> str:
        """Of a file that may be either. Its name is taken at its word if the model has only that kind of encoder."""
        kinds = {encoder.kind for encoder in self.encoders}
        named = AUDIO if MEDIA_ENDINGS.get(reference.rpartition(".")[2].lower()) == AUDIO else IMAGE
        if kinds <= {named}:
            return named
        for kind in (named, AUDIO if named == IMAGE else IMAGE):
            with suppress(BadSample):
                (clip_size if kind == AUDIO else image_header)(locate(reference, media_root, self.downloads))
                return kind
        return named

    def _items(self, medium: Media, media_root: Path) -> list[Item]:
        encoders = [(number, encoder) for number, encoder in enumerate(self.encoders) if encoder.kind == medium.kind]
        location = locate(medium.reference or "", media_root, self.downloads)
        if medium.kind == IMAGE:
            start, file_frames = 0, 0
            width, height, wide = image_header(location)
        else:
            wide = False
            start, width, height, file_frames = clip_size(location, medium.offset, medium.duration)
        described = (width, height, location, medium.kind, 0, start, file_frames, slice_checksum(location), wide)
        return [Item(number, 0, encoder.rows(width, height), *described) for number, encoder in encoders]

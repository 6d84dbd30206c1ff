"""A sample as the model sees it: tokens, with room for each image's features, cut to length."""

import hashlib
import os
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from motley.data.chat import Chat, Span
from motley.data.conversation import Conversation
from motley.data.images import image_size, locate
from motley.data.problems import BadSample

RowCount = Callable[[int, int], int]  # an image's width and height, to the rows that one encoder makes of it


class Item(NamedTuple):
    """One image for one encoder. With several encoders, an image's items follow each other."""

    encoder: int
    position: int
    rows: int
    width: int
    height: int
    location: str


@dataclass(frozen=True)
class Sample:
    ids: list[int]  # 0 where features go
    answers: list[Span]
    items: list[Item]
    truncated: bool = False

    @property
    def supervised(self) -> int:
        return sum(stop - start for start, stop in self.answers)

    def digest(self, media_root: Path) -> int:
        """The same wherever the data is moved. Runs store it, so what goes into it must never change."""
        root = os.path.join(media_root, "")
        items = [(item.position, item.rows, item.location.removeprefix(root)) for item in self.items]
        digest = hashlib.blake2b(array("i", self.ids), digest_size=8)
        digest.update(ascii((self.answers, items)).encode())
        return int.from_bytes(digest.digest(), signed=True)

    def cut(self, length: int) -> "Sample":
        """The first `length` tokens, or fewer if that would end inside an image."""
        for item in self.items:
            if item.encoder == 0:
                image_start = item.position
            if item.position + item.rows > length:
                length = min(length, image_start)
                break
        answers = [(start, min(stop, length)) for start, stop in self.answers if start < length]
        return replace(
            self, ids=self.ids[:length], answers=answers, items=[i for i in self.items if i.position < length]
        )


@dataclass(frozen=True)
class Sampler:
    """Turns conversations into samples."""

    chat: Chat
    row_counts: tuple[RowCount, ...]  # by encoder
    vocabulary: int

    def sample(self, conversation: Conversation, media_root: Path, prompt: bool = False) -> Sample:
        locations = [locate(reference, media_root) for reference in conversation.images()]
        if locations and not self.row_counts:
            raise BadSample("no encoder", "it has an image, but the recipe has no encoders.image")
        sizes = [image_size(location) for location in locations]
        tokens = self.chat.encode(conversation, prompt)

        images = dict(zip(tokens.images, zip(sizes, locations, strict=True), strict=True))
        ids: list[int] = []
        items, widths = [], [1] * len(tokens.ids)
        for at, token in enumerate(tokens.ids):
            if at not in images:
                ids.append(token)
                continue
            (size, location), start = images[at], len(ids)
            for encoder, count in enumerate(self.row_counts):
                items.append(Item(encoder, len(ids), count(*size), *size, location))
                ids += [0] * items[-1].rows
            widths[at] = len(ids) - start
        if max(ids, default=0) >= self.vocabulary:
            detail = f"{self.chat.decode([max(ids)])!r} is token {max(ids)}, but the model has {self.vocabulary}"
            raise BadSample("token without an embedding", detail)
        moved = [0, *accumulate(widths)]
        answers = [(max(moved[start], 1), moved[stop]) for start, stop in tokens.answers]  # nothing predicts token 0
        return Sample(ids, [(start, stop) for start, stop in answers if start < stop], items)

"""The one form that every shape of row is brought to, and how listed media find their places in it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from motley.data.problems import BadSample
from motley.errors import counted

IMAGE, AUDIO = "image", "audio"
PLACEHOLDERS = {IMAGE: "<image>", AUDIO: "<audio>"}
NOUNS = {IMAGE: "image", AUDIO: "clip"}
PLAIN = "plain"  # the role of a text that is no chat, and is supervised whole


@dataclass(frozen=True)
class Media:
    reference: str | None = None  # a path, address or data URI; None until matched with the row's list
    kind: str = IMAGE
    offset: float = 0.0  # seconds, as the next
    duration: float | None = None


Part = str | Media


@dataclass(frozen=True)
class Call:
    """A call of a tool."""

    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True)
class Turn:
    role: str  # system, user, assistant, tool or plain
    parts: tuple[Part, ...]
    supervised: bool = False
    thought: str = ""  # an answer's reasoning, where the row keeps that apart from its text
    calls: tuple[Call, ...] = ()
    call_id: str | None = None  # of a tool's result, as the next
    tool_name: str | None = None

    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    tools: tuple[dict[str, Any], ...] = ()  # their schemas, in OpenAI's form
    paired: bool = field(default=False, compare=False)  # a prompt and its completion, which may be rendered already
    unfinished: bool = False  # plain text that the next row goes on with

    @property
    def plain(self) -> bool:
        return self.turns[0].role == PLAIN

    def media(self) -> list[Media]:
        return _media(self.turns)

    def texts(self) -> list[str]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, str)]

    def spelled_placeholders(self) -> list[str]:
        """Those that stay text because the sample has no such media."""
        text = "\n".join(self.texts())
        if "<" not in text:
            return []
        spelled = [kind for kind, mark in PLACEHOLDERS.items() if mark in text]
        return [PLACEHOLDERS[kind] for kind in spelled if all(media.kind != kind for media in self.media())]


def conversation_of(turns: list[Turn], listed: Sequence[Media]) -> Conversation:
    """Give each listed item its place. `<image>` is a placeholder only where there are images to place."""
    present = _media(turns)
    if not present and not listed:
        return Conversation(tuple(turns))
    for kind in (AUDIO, IMAGE):  # those without placeholders go in front, so images end up first
        own, inline = ([media for media in items if media.kind == kind] for items in (listed, present))
        if own != inline:  # some rows name their media in both ways
            turns = _placed(turns, own, kind)
    return Conversation(tuple(turns))


def with_own_media(turn: Turn, items: Sequence[Media]) -> Turn:
    """For media that a turn names beside its text: at its placeholders, or else in front."""
    as_question = replace(turn, role="user")
    [placed] = conversation_of([as_question], items).turns
    return replace(placed, role=turn.role)


def _media(turns: Sequence[Turn]) -> list[Media]:
    return [part for turn in turns for part in turn.parts if isinstance(part, Media)]


def _placed(turns: list[Turn], items: list[Media], kind: str) -> list[Turn]:
    place = Media(kind=kind)
    asks = any(turn.role == "user" for turn in turns)
    if items and place not in _media(turns):
        turns = [turn if asks and turn.role == "assistant" else _with_places(turn, place) for turn in turns]
    if items and place not in _media(turns):
        first = next((at for at, turn in enumerate(turns) if turn.role in ("user", PLAIN)), None)
        if first is None:
            first = sum(turn.role == "system" for turn in turns[:1])
            turns = [*turns[:first], Turn("user", ()), *turns[first:]]
        turns[first] = replace(turns[first], parts=(*[place] * len(items), *turns[first].parts))
    if (places := _media(turns).count(place)) != len(items):
        detail = f"{counted(places, f'{PLACEHOLDERS[kind]} placeholder')} but {counted(len(items), NOUNS[kind])}"
        raise BadSample("wrong placeholder count", detail)
    waiting = iter(items)
    return [replace(turn, parts=tuple(next(waiting) if p == place else p for p in turn.parts)) for turn in turns]


def _with_places(turn: Turn, place: Media) -> Turn:
    parts, mark = list[Part](), PLACEHOLDERS[place.kind]
    for part in turn.parts:
        pieces = re.split(f"({mark})", part) if isinstance(part, str) else [part]
        parts += [place if piece == mark else piece for piece in pieces if piece]
    return replace(turn, parts=tuple(parts))

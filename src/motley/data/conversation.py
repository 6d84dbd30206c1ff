"""The one form that every shape of row is brought to, and how listed media find their places in it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from motley.data.media.locations import Reference
from motley.data.media.modalities import MODALITIES
from motley.data.media.modality import IMAGE
from motley.data.problems import BadSample
from motley.errors import counted

PLACEHOLDERS = {kind: modality.placeholder for kind, modality in MODALITIES.items()}
NOUNS = {kind: modality.noun for kind, modality in MODALITIES.items()}
PLAIN = "plain"  # the role of a text that is no chat, and is supervised whole


@dataclass(frozen=True)
class Media:
    reference: Reference | None = (
        None  # a path, address, data URI or list of frames; None until matched with the row's list
    )
    kind: str = IMAGE
    offset: float = 0.0  # in seconds
    duration: float | None = None  # in seconds; None reaches to the file's end

    @property
    def is_stretch(self) -> bool:
        return bool(self.offset) or self.duration is not None

    def within(self, offset: float, duration: float | None) -> "Media":
        """This stretch of it. It may be told its stretch twice, but not two different ones."""
        stretch = replace(self, offset=offset, duration=duration)
        if not stretch.is_stretch:
            return self
        if self.is_stretch and stretch != self:
            raise BadSample("not a time", f"two different stretches are named of one {NOUNS[self.kind]}")
        return stretch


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
    call_id: str | None = None  # the call that a tool's result answers
    tool_name: str | None = None  # the tool that gave a result

    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    tools: tuple[dict[str, Any], ...] = ()  # their schemas, in OpenAI's form
    paired: bool = field(default=False, compare=False)  # a prompt and its completion, which may be rendered already
    unfinished: bool = False  # plain text that the next row goes on with
    rejected: "Conversation | None" = None  # the other side, if this is the chosen one of a pair
    values: Mapping[str, Any] = field(default_factory=dict, compare=False)  # see `Sample.with_values`

    @property
    def plain(self) -> bool:
        return self.turns[0].role == PLAIN

    def media(self) -> list[Media]:
        return _media(self.turns)

    def with_changed_media(self, change: Callable[[Media], Media]) -> "Conversation":
        return replace(self, turns=tuple(_changed(self.turns, change)))

    def texts(self) -> list[str]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, str)]

    def spelled_placeholders(self) -> list[str]:
        """The placeholders that stay text, because the sample has no such media."""
        text = "\n".join(self.texts())
        if "<" not in text:
            return []
        kinds = {medium.kind for medium in self.media()}
        return [placeholder for kind, placeholder in PLACEHOLDERS.items() if placeholder in text and kind not in kinds]


def conversation_of(turns: list[Turn], listed: Sequence[Media]) -> Conversation:
    """Gives each listed medium its place. `<image>` is a placeholder only where there are images to place."""
    in_turns = _media(turns)
    if not in_turns and not listed:
        return Conversation(tuple(turns))
    for kind in reversed(MODALITIES):  # each kind that has no placeholders goes in front of those placed before
        listed_of_kind = [medium for medium in listed if medium.kind == kind]
        if listed_of_kind != [medium for medium in in_turns if medium.kind == kind]:  # some rows name them both ways
            turns = _placed(turns, listed_of_kind, kind)
    return Conversation(tuple(turns))


def with_turn_media(turn: Turn, media: Sequence[Media]) -> Turn:
    """Places the media that a turn names beside its text: at its placeholders, or else in front."""
    as_question = replace(turn, role="user")
    [placed] = conversation_of([as_question], media).turns
    return replace(placed, role=turn.role)


def _media(turns: Sequence[Turn]) -> list[Media]:
    return [part for turn in turns for part in turn.parts if isinstance(part, Media)]


def _changed(turns: Sequence[Turn], change: Callable[[Media], Media]) -> list[Turn]:
    """The turns with each medium changed, in order."""
    changed = []
    for turn in turns:
        parts = tuple(change(part) if isinstance(part, Media) else part for part in turn.parts)
        changed.append(replace(turn, parts=parts))
    return changed


def _placed(turns: list[Turn], media: list[Media], kind: str) -> list[Turn]:
    """Fills the turns' slots for this kind with the media, in order. A slot is a `Media` without a reference."""
    slot = Media(kind=kind)

    def is_slot(medium: Media) -> bool:
        return medium.kind == kind and medium.reference is None

    if media and not any(map(is_slot, _media(turns))):
        turns = _split_at(turns, PLACEHOLDERS[kind], {PLACEHOLDERS[kind]: slot})
    if media and not any(map(is_slot, _media(turns))):
        if numbered := _numbered_placeholders(turns, media):
            return _split_at(turns, "|".join(map(re.escape, numbered)), numbered)
        turns = _with_leading_parts(turns, [slot] * len(media))
    slots = sum(map(is_slot, _media(turns)))
    if slots != len(media):
        detail = f"{counted(slots, f'{PLACEHOLDERS[kind]} placeholder')} but {counted(len(media), NOUNS[kind])}"
        raise BadSample("wrong placeholder count", detail)

    waiting = iter(media)
    return _changed(turns, lambda part: next(waiting).within(part.offset, part.duration) if is_slot(part) else part)


def _may_hold_placeholders(turn: Turn, turns: list[Turn]) -> bool:
    """A placeholder in an answer is text, unless the row has no user turn."""
    return turn.role != "assistant" or all(other.role != "user" for other in turns)


def _split_at(turns: list[Turn], pattern: str, media_by_placeholder: dict[str, Media]) -> list[Turn]:
    """Replaces the placeholders that match the pattern with their media."""
    split = []
    for turn in turns:
        if not _may_hold_placeholders(turn, turns):
            split.append(turn)
            continue
        parts: list[Part] = []
        for part in turn.parts:
            if isinstance(part, str):
                parts += [media_by_placeholder.get(piece, piece) for piece in re.split(f"({pattern})", part) if piece]
            else:
                parts.append(part)
        split.append(replace(turn, parts=tuple(parts)))
    return split


def _numbered_placeholders(turns: list[Turn], media: list[Media]) -> dict[str, Media]:
    """Such as MMMU's `<image 1>` and Phi's `<|image_1|>`, if they name just these media, counting from 1."""
    text = "\n".join(turn.text() for turn in turns if _may_hold_placeholders(turn, turns))
    matches = re.finditer(rf"<\|?{media[0].kind}[ _]?([0-9]{{1,4}})\|?>", text)
    numbers = {match[0]: int(match[1]) for match in matches}
    if set(numbers.values()) != set(range(1, len(media) + 1)):
        return {}
    return {placeholder: media[number - 1] for placeholder, number in numbers.items()}


def _with_leading_parts(turns: list[Turn], parts: Sequence[Part]) -> list[Turn]:
    """Puts parts before the first user turn's text. A chat that has no such turn gets one."""
    for number, turn in enumerate(turns):
        if turn.role in ("user", PLAIN):
            return [*turns[:number], replace(turn, parts=(*parts, *turn.parts)), *turns[number + 1 :]]
    return with_user_turn(turns, parts)


def with_user_turn(turns: Sequence[Turn], parts: Sequence[Part] = ()) -> list[Turn]:
    """Adds a user turn at the beginning, or behind the system message."""
    number = 1 if turns and turns[0].role == "system" else 0
    return [*turns[:number], Turn("user", tuple(parts)), *turns[number:]]

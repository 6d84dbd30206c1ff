"""A row in the `messages` or the LLaVA shape, read as one kind of conversation."""

import re
from dataclasses import dataclass
from typing import Any

from motley.data.problems import BadSample
from motley.errors import counted, either

PLACEHOLDER = "<image>"
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}
AUDIO = ("audio", "audios", "audio_url", "input_audio")
VIDEO = ("video", "videos", "video_url")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Media:
    reference: str | None = None  # a path or a data URI; None until matched with the row's list


Part = str | Media


@dataclass(frozen=True)
class Turn:
    role: str
    parts: tuple[Part, ...]
    supervised: bool = False


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]

    def images(self) -> list[str]:
        return [part.reference or "" for turn in self.turns for part in turn.parts if isinstance(part, Media)]

    def spells_placeholder(self) -> bool:
        return any(PLACEHOLDER in part for turn in self.turns for part in turn.parts if isinstance(part, str))


def read_conversation(row: Any) -> Conversation:
    if not isinstance(row, dict):
        raise BadSample("not a sample", f"expected an object, got {str(row)[:40]!r}")
    fields = _present(row)
    messages = fields.get("messages") or fields.get("conversations")
    if not isinstance(messages, list):
        raise BadSample("no conversation", f"expected a list under `messages` or `conversations`; it has {list(row)}")
    for name in (*AUDIO, *VIDEO):
        if name in fields:
            raise BadSample("unsupported media", f"it has `{name}`; only images are read")
    listed = fields.get("images") or fields.get("image") or []
    images = [_reference(entry) for entry in (listed if isinstance(listed, list) else [listed]) if entry]
    return conversation_of([_turn(message) for message in messages], images)


def conversation_of(turns: list[Turn], images: list[str | None]) -> Conversation:
    """Give each listed image its place. `<image>` is a placeholder only where there are images to place."""
    if images and not _open_places(turns):
        turns = [turn if turn.role == "assistant" else _with_placeholders(turn) for turn in turns]
    if images and not _open_places(turns):
        first = next((at for at, turn in enumerate(turns) if turn.role == "user"), None)
        if first is None:
            first = sum(turn.role == "system" for turn in turns[:1])
            turns = [*turns[:first], Turn("user", ()), *turns[first:]]
        turns[first] = Turn("user", (*[Media()] * len(images), *turns[first].parts))
    if (places := _open_places(turns)) != len(images):
        detail = f"{counted(places, f'{PLACEHOLDER} placeholder')} but {counted(len(images), 'image')}"
        raise BadSample("wrong placeholder count", detail)
    waiting = iter(images)
    return Conversation(
        tuple(
            Turn(turn.role, tuple(Media(next(waiting)) if p == Media() else p for p in turn.parts), turn.supervised)
            for turn in turns
        )
    )


def _open_places(turns: list[Turn]) -> int:
    return sum(turn.parts.count(Media()) for turn in turns)


def _with_placeholders(turn: Turn) -> Turn:
    parts: list[Part] = []
    for part in turn.parts:
        pieces = re.split(f"({PLACEHOLDER})", part) if isinstance(part, str) else [part]
        parts += [Media() if piece == PLACEHOLDER else piece for piece in pieces if piece]
    return Turn(turn.role, tuple(parts), turn.supervised)


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    """Absent, null and empty fields read alike, whatever the case of their names."""
    return {name.strip().lower(): value for name, value in fields.items() if value not in (None, "", [], {})}


def _turn(message: Any) -> Turn:
    if not isinstance(message, dict):
        raise BadSample("not a message", f"expected an object with `role` and `content`, got {str(message)[:40]!r}")
    fields = _present(message)
    written = fields.get("role") or fields.get("from")
    if (role := ROLES.get(str(written).strip().lower())) is None:
        raise BadSample("unknown role", f"{written!r} is not {either(ROLES)}")
    if "tool_calls" in fields or "function_call" in fields:
        raise BadSample("unsupported message", "tool calls are not read")
    if not {"content", "value"} & {name.strip().lower() for name in message} and len(fields) > 1:
        raise BadSample("not a message", f"expected `content` or `value`; it has {list(message)}")
    content = fields.get("content", fields.get("value", ""))
    parts = tuple(_part(part) for part in (content if isinstance(content, list) else [content]) if part is not None)
    if role == "assistant" and any(isinstance(part, Media) for part in parts):
        raise BadSample("unsupported message", "an answer holds an image")
    masked = str(fields.get("weight")).lower() in ("0", "0.0", "false")
    return Turn(role, parts, supervised=role == "assistant" and not masked)


def _part(part: Any) -> Part:
    if not isinstance(part, dict):
        return _text(part)
    fields = _present(part)
    kind = str(fields.get("type", "text" if "text" in fields else None)).lower()
    if kind in ("text", "input_text", "output_text"):
        return _text(fields.get("text", ""))
    if kind in ("image", "image_url", "input_image"):
        return Media(_reference(fields))
    raise BadSample("unsupported media", f"a part of type {kind!r}; only text and images are read")


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise BadSample("not a message", f"expected text, got {str(value)[:40]!r}")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return _SURROGATE.sub("\ufffd", text)  # half an emoji, as cut by a careless tool


def _reference(entry: Any) -> str | None:
    if isinstance(entry, dict):
        inner = next((entry[name] for name in ("image_url", "image", "url", "path") if entry.get(name)), None)
        return None if inner is None and "type" in entry else _reference(inner)
    if not isinstance(entry, str):
        raise BadSample("not an image reference", f"expected a path, got {str(entry)[:40]!r}")
    return entry

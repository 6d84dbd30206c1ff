"""The shapes that rows come in, told apart by their columns."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from motley.data import limits
from motley.data.conversation import AUDIO, IMAGE, PLACEHOLDERS, PLAIN, Conversation, Media, Turn, conversation_of
from motley.data.locations import looks_like_media
from motley.data.messages import is_empty, present, reference_of, text_of, turn_of
from motley.data.problems import BadSample
from motley.errors import excerpt
from motley.recipe.columns import COLUMNS, KNOWN, column_name
from motley.recipe.schema import Columns

MOST_LITERALS = 100_000  # in a list as Python prints it, whose parser needs a kilobyte for each
_MEDIA = ("image", "audio", "audio_filepath", "file_name")
_SPOKEN = ("messages", "texts", "prompt", "completion", "input")
Fields = dict[str, Any]
Kinds = Callable[[str], str]  # whether a reference is to an image or a clip


@dataclass(frozen=True)
class Shapes:
    """How one data set's rows are read."""

    columns: Columns = field(default_factory=dict)
    prompt: str | None = None  # for rows that have only a caption or transcript

    def names(self) -> frozenset[str]:
        """The columns that mean something, in lower case."""
        return KNOWN | {column_name(name) for name in self.columns.values() if name}

    @cached_property
    def _meanings(self) -> dict[str, list[tuple[int, str]]]:
        """For a column in lower case: its place among its rivals, and what it means."""
        mapped = {ours: column_name(theirs or "") for ours, theirs in self.columns.items()}
        meanings: dict[str, list[tuple[int, str]]] = {}
        for meaning, names in COLUMNS.items():
            chosen = [mapped[name] for name in names if name in mapped]
            for place, name in enumerate(chosen or [name for name in names if name not in mapped.values()]):
                meanings.setdefault(name, []).append((place, meaning))
        meanings[""] = []
        return meanings

    def fields(self, row: Any) -> Fields:
        """By what they mean. Those that the row has but leaves empty are None."""
        if not isinstance(row, dict):
            raise BadSample("not a sample", f"expected an object, got {excerpt(row)}")
        fields: Fields = {}
        found = [(*own, name) for name in row for own in self._meanings.get(column_name(name), ())]
        for _, meaning, name in sorted(found):
            if fields.get(meaning) is None:
                fields[meaning] = None if is_empty(row[name]) else row[name]
        if fields.keys().isdisjoint(("text", *_SPOKEN, *_MEDIA)):
            raise BadSample("no known shape", f"its columns are {list(row)}; say what they hold in data.columns")
        return fields

    def unread_media(self, row: Fields) -> list[str]:
        """The columns that seem to hold media, but have no name that says so."""
        return [name for name in row if looks_like_media(row[name]) and column_name(name) not in self.names()]

    def read(self, fields: Fields, kind_of: Kinds = lambda reference: IMAGE) -> Conversation:
        unanswered = "text" not in fields and not fields.keys().isdisjoint(_SPOKEN)  # a chat, if only an empty one
        fields = {name: value for name, value in fields.items() if value is not None}
        if "video" in fields:
            raise BadSample("unsupported media", "it has a video; images and audio are read")
        media = _listed_media(fields, kind_of)
        turns = _chat(fields) or ([Turn("user", ())] if unanswered else self._text(fields, media))
        if "system" in fields and turns[0].role not in ("system", PLAIN):
            turns.insert(0, Turn("system", (text_of(fields["system"]),)))
        conversation = conversation_of(turns, media)
        if (size := sum(map(len, conversation.texts()))) > limits.TEXT_CHARACTERS:
            raise BadSample("text too large", f"{size:,} characters are over the limit of {limits.TEXT_CHARACTERS:,}")
        return conversation

    def _text(self, fields: Fields, media: list[Media]) -> list[Turn]:
        """A caption or transcript, or else plain text."""
        text = text_of(fields.get("text", ""))
        laid_out = "file_name" not in fields and any(PLACEHOLDERS[item.kind] in text for item in media)
        if laid_out or not media:
            return [Turn(PLAIN, (text,), supervised=bool(text))]
        return [Turn("user", (self.prompt or "",)), Turn("assistant", (text,), supervised=True)]


def is_caption(fields: Fields) -> bool:
    """Whether a row's prompt is the recipe's."""
    filled = {name for name, value in fields.items() if value is not None}
    return filled.isdisjoint(_SPOKEN) and not filled.isdisjoint(_MEDIA)


def _chat(fields: Fields) -> list[Turn]:
    if "messages" in fields and (messages := _list(fields, "messages")):
        return [turn_of(message) for message in messages]
    turns = [turn for name in ("texts", "history") for pair in _list(fields, name) for turn in _exchange(pair)]
    question = [fields[name] for name in ("prompt", "input") if name in fields]
    answer = fields.get("completion", fields.get("text") if question else None)
    if question and isinstance(question[0], list):
        turns += [replace(turn_of(message), supervised=False) for message in question[0]]
    elif question:
        turns.append(Turn("user", ("\n".join(map(text_of, question)),)))
    if isinstance(answer, list):
        return turns + [turn_of(message) for message in answer]
    return turns if answer is None else [*turns, Turn("assistant", (text_of(answer),), supervised=True)]


def _exchange(pair: Any) -> list[Turn]:
    if isinstance(pair, dict) and present(pair).keys() & {"role", "from"}:
        return [turn_of(pair)]
    if isinstance(pair, dict) and present(pair).keys() & {"user", "assistant"}:
        pair = [present(pair).get(role) for role in ("user", "assistant")]
    if not isinstance(pair, list) or len(pair) != 2:
        raise BadSample("not a message", f"expected a question and its answer, got {excerpt(pair)}")
    return [turn_of({"role": role, "content": text}) for role, text in zip(("user", "assistant"), pair, strict=True)]


def _list(fields: Fields, name: str) -> list[Any]:
    value = fields.get(name, [])
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        value = [dict(zip(value, entry, strict=False)) for entry in zip(*value.values(), strict=False)]  # by column
    if not isinstance(value := decoded(value) if isinstance(value, str) else value, list):
        raise BadSample("not a list", f"expected a list under `{name}`, got {excerpt(value)}")
    return [entry for entry in value if entry is not None]


def decoded(cell: str) -> Any:
    """A list that was written into a text, as JSON or as Python prints it. Any other text is returned as it is."""
    if re.match(r"""\s*\[\s*[\[\]{"']""", cell):
        for parse in (json.loads, ast.literal_eval) if cell.count(",") < MOST_LITERALS else (json.loads,):
            try:
                with warnings.catch_warnings(action="ignore"):
                    value = json.loads(json.dumps(parse(cell.strip())))
                return cell if limits.too_deep(value, cell) else value
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return cell


def _listed_media(fields: Fields, kind_of: Kinds) -> list[Media]:
    def references(name: str) -> list[str]:
        value = decoded(value) if isinstance(value := fields.get(name, []), str) else value
        entries = (entry for entry in (value if isinstance(value, list) else [value]) if not is_empty(entry))
        return [reference for reference in map(reference_of, entries) if reference and reference.strip()]

    if fields.keys().isdisjoint(_MEDIA):
        return []
    media = [Media(reference, kind) for kind in (IMAGE, AUDIO) for reference in references(kind)]
    if not any(item.kind == AUDIO for item in media) and (clips := references("audio_filepath")):
        stretch = _seconds(fields, "offset"), _seconds(fields, "duration") or None
        media += [Media(reference, AUDIO, *stretch) for reference in clips]
    return media or [Media(reference, kind_of(reference)) for reference in references("file_name")]


def _seconds(fields: Fields, name: str) -> float:
    try:
        seconds = float(re.sub(r"(?i)^\s*(nan)?\s*$", "0", str(fields.get(name, 0))))  # as pandas leaves a cell empty
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise BadSample("not a time", f"`{name}` must be seconds, as in 1.5, not {excerpt(fields[name])}")
    return seconds

"""The shapes that rows come in, told apart by their columns."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from motley.data import limits
from motley.data.conversation import AUDIO, IMAGE, PLACEHOLDERS, PLAIN, Conversation, Media, Turn, conversation_of
from motley.data.index import notes
from motley.data.media.locations import looks_like_media
from motley.data.problems import BadSample
from motley.data.rows import cells
from motley.data.rows.ambiguity import AMBIGUOUS, Doubts
from motley.data.rows.keys import Keys
from motley.data.rows.messages import MessageReader, is_message, tools_of
from motley.data.rows.nested import flattened
from motley.errors import excerpt
from motley.recipe.columns import (
    COLUMNS,
    JOIN_PIECES,
    KNOWN,
    NUMBERED_MEDIUM,
    column_name,
    joined_columns,
    named_columns,
)
from motley.recipe.schema import Columns

MEDIA = ("image", "audio", "audio_filepath", "file_name")
SPOKEN = ("messages", "texts", "prompt", "completion", "input", "answers", "chosen")
TIMES = ("offset", "duration", "start", "end")


class Passage(NamedTuple):
    """A row that is a stretch of one long plain text."""

    text: str
    before: str  # the end of the stretch before it, if there is one
    is_last: bool


class MediaFiles(NamedTuple):
    """What reading a row may ask about a reference to a medium."""

    kind_of: Callable[[str], str] = lambda reference: IMAGE
    exists: Callable[[str], bool] = lambda reference: True


class Reading(NamedTuple):
    conversations: list[Conversation]  # several for a row with several captions
    notes: list[str]  # see `data.notes`
    unread_keys: set[str]  # within its turns and parts


@dataclass(frozen=True)
class RowSchema:
    """How one data set's rows are read."""

    columns: Columns = field(default_factory=dict)
    prompt: str | None = None  # for rows that have only a caption or transcript
    ignore: tuple[str, ...] = ()

    @cached_property
    def named(self) -> frozenset[str]:
        """The columns that the recipe names."""
        return frozenset(name for written in self.columns.values() if written for name in named_columns(written))

    def names(self) -> frozenset[str]:
        """The columns that mean something, in lower case."""
        return (KNOWN | self.named) - self.ignored

    @cached_property
    def ignored(self) -> frozenset[str]:
        """`columns: {audio: null}` ignores all spellings of that column."""
        unset = (names for meaning, names in COLUMNS.items() if self.chosen.get(meaning, "") is None)
        return frozenset([*map(column_name, self.ignore), *(name for names in unset for name in names)]) - self.named

    @cached_property
    def chosen(self) -> Columns:
        """The recipe's `columns`, by what they mean."""
        return {
            meaning: self.columns[name]
            for meaning, names in COLUMNS.items()
            for name in names[::-1]
            if name in self.columns
        }

    @cached_property
    def spellings(self) -> dict[str, tuple[str, ...]]:
        """For each meaning, the columns that can have it."""
        return {
            meaning: named_columns(chosen)
            if (chosen := self.chosen.get(meaning))
            else tuple(own for own in names if own not in self.named)
            for meaning, names in COLUMNS.items()
        }

    @cached_property
    def meanings(self) -> dict[str, list[str]]:
        """The other way round."""
        meanings: dict[str, list[str]] = {}
        for meaning, names in self.spellings.items():
            for name in names:
                meanings.setdefault(name, []).append(meaning)
        return meanings

    def read(self, row: Any, files: MediaFiles = MediaFiles()) -> Reading:  # noqa: B008
        if isinstance(row, Passage):
            before = [Turn(PLAIN, (row.before,))] if row.before else []
            turns = (*before, Turn(PLAIN, (row.text,), supervised=True))
            return Reading([Conversation(turns, unfinished=not row.is_last)], [], set())
        if isinstance(row, list) and row and is_message(row[0]):
            row = {"messages": row}
        if not isinstance(row, dict):
            raise BadSample("not a sample", f"expected an object, got {excerpt(row)}")
        return _RowReader(self, flattened(row, files.exists), files).read()


class _RowReader:
    def __init__(self, schema: RowSchema, row: dict[str, Any], files: MediaFiles) -> None:
        self.schema, self.row, self.files = schema, row, files
        self.keys, self.messages = Keys(row, schema.ignored), MessageReader(schema.ignored)
        self.present = {meaning for name in self.keys.names for meaning in schema.meanings.get(name, ())}
        self.notes: list[str] = []
        self.question: str | None = None  # the columns of the question, as a join
        self.has_question = False

    def read(self) -> Reading:
        media = self._media()
        if not media and self.present.isdisjoint(("text", *SPOKEN, *MEDIA)):
            raise BadSample("no known shape", f"its columns are {list(self.row)}; say what they hold in data.columns")
        self._leave_out_if_undesirable()
        conversations = [self._conversation(turns, media) for turns in self._chats() or self._texts(media)]
        if self.keys.unread:
            self.notes += (notes.UNREAD_COLUMN + name for name in self._doubts(conversations[0]).check())
        self.notes += (notes.COLUMN + name for name in self.keys.names & self.schema.named)
        if self.messages.asks_to_learn_a_question:
            self.notes.append(notes.QUESTIONS_TO_LEARN)
        return Reading(conversations, self.notes, self.messages.unread)

    def _take(self, meaning: str) -> Any:
        """The value of the column with this meaning, or None."""
        if meaning not in self.present:
            return None
        chosen = self.schema.chosen.get(meaning) or ""
        if not joined_columns(chosen):
            return self.keys.take(*self.schema.spellings[meaning])
        return self._joined(chosen) if self.keys.first(*self.schema.spellings[meaning]) else None

    def _joined(self, join: str) -> str:
        """In one pass, so that braces in a cell are never looked at. An empty cell leaves no line."""

        def filled(piece: re.Match[str]) -> str:
            if piece[1] is None:
                return piece[0][0]
            value = self.keys.take(column_name(piece[1]))
            return "" if value is None else cells.lines_or_text(value)

        lines = ((line, JOIN_PIECES.sub(filled, line)) for line in join.split("\n"))
        return "\n".join(text for line, text in lines if text or not line).strip("\n")

    def _column(self, meaning: str) -> str | None:
        """Which of the row's columns has this meaning and a value."""
        return self.keys.first(*self.schema.spellings[meaning]) if meaning in self.present else None

    def _leave_out_if_undesirable(self) -> None:
        """KTO's data sets call that column `label`, a name that means this only where it holds true or false."""
        name = self._column("desirable")
        is_verdict = (
            str(self.keys.values.get("label")).lower() in ("true", "false") and "label" not in self.schema.named
        )
        if name is None and is_verdict and any(map(self._column, ("messages", "completion"))):
            name = "label"
        if name and not cells.switch_of(self.keys.take(name), name):
            raise BadSample(notes.UNDESIRABLE, f"its `{name}` is {excerpt(self.keys.values[name])}")

    def _conversation(self, turns: list[Turn], media: list[Media]) -> Conversation:
        if turns[0].role not in ("system", PLAIN) and (system := self._take("system")) is not None:
            turns = [Turn("system", (cells.text_of(system),)), *turns]
        if len(turns) > 1 and any(turn.role == PLAIN for turn in turns):
            raise BadSample("unsupported message", "a `pretrain` message is plain text, and must stand alone")
        conversation = conversation_of(turns, media)
        if (size := sum(map(len, conversation.texts()))) > limits.TEXT_CHARACTERS:
            raise BadSample("text too large", f"{size:,} characters are over the limit of {limits.TEXT_CHARACTERS:,}")
        if not conversation.plain and (tools := self._take("tools")) is not None and cells.decoded_object(tools):
            conversation = replace(conversation, tools=tools_of(tools))
        if self.question and len(turns) == 2:
            conversation = replace(conversation, paired=True)
        return conversation

    def _chats(self) -> list[list[Turn]]:
        """None for a row that is a caption or plain text."""
        turns = self._listed_turns("messages")
        from_messages = self.has_question = bool(turns)
        if not from_messages:
            turns = self._listed_turns("texts") + self._listed_turns("history")
            self.has_question = bool(turns)
            turns += self._question()
        if turns and turns[-1].role in ("assistant", PLAIN) and (from_messages or not self._has_answer_column()):
            return [turns]
        if (chosen := self._take("chosen")) is not None:
            return [self._with_chosen(turns, chosen)]
        if answers := self._answers(has_question=bool(turns)):
            return [turns + self._with_thought(answer) for answer in answers]
        is_chat = bool(turns) or ("text" not in self.present and not self.present.isdisjoint(SPOKEN))
        return [turns or [Turn("user", ())]] if is_chat else []

    def _has_answer_column(self) -> bool:
        return any(map(self._column, ("completion", "answers", "chosen")))

    def _listed_turns(self, meaning: str) -> list[Turn]:
        value = self._take(meaning)
        return [] if value is None else self.messages.turns(cells.list_of(value, meaning))

    def _question(self) -> list[Turn]:
        column = self._column("prompt")
        prompt = self._take("prompt")
        if isinstance(prompt, list):
            self.has_question = True
            return [replace(turn, supervised=False) for turn in self.messages.turns(prompt)]
        addition = self._column("input")
        if not (pieces := [value for value in (prompt, self._take("input")) if value is not None]):
            return []
        chosen = self.schema.chosen.get("prompt") or ""
        self.question = chosen if joined_columns(chosen) else f"{{{column or addition}}}"
        self.has_question = True
        return self.messages.turns([{"role": "user", "content": "\n".join(map(cells.text_of, pieces))}])

    def _answers(self, has_question: bool) -> list[list[Turn]]:
        """The turns of each."""
        name = self._column("completion")
        if (value := self._take("completion")) is None:
            if (listed := self._take("answers")) is not None:
                return [_answer(_commonest(listed))]
            texts = self._captions() if has_question else []
            return [_answer(text) for text in texts]
        if is_message(value) or (isinstance(value, list) and is_message(value[0])):
            return [self.messages.turns(value if isinstance(value, list) else [value])]
        if isinstance(value, list) and name == "answer" and "completion" not in self.schema.chosen:
            if len(set(map(str, value))) == len(value) > 1:
                raise BadSample(
                    AMBIGUOUS,
                    "`answer` is a list, which may be one answer or several people's. To learn it as JSON, set "
                    "`data.columns: {completion: answer}`. "
                    "To learn the commonest, set `data.columns: {answers: answer}`",
                )
            return [_answer(_commonest(value))]
        return [_answer(cells.json_or_text(value))]

    def _with_thought(self, answer: list[Turn]) -> list[Turn]:
        name = self._column("reasoning_content")
        if name is None or answer[-1].thought or not isinstance(self.keys.values[name], str):
            return answer
        return [*answer[:-1], replace(answer[-1], thought=cells.text_of(self._take("reasoning_content")))]

    def _with_chosen(self, earlier: list[Turn], chosen: Any) -> list[Turn]:
        """Only the better answer of a pair is learnt. As a list of messages it may repeat the question."""
        messages = chosen if isinstance(chosen, list) else [chosen]
        turns = self.messages.turns(messages) if is_message(messages[0]) else _answer(cells.json_or_text(chosen))
        if turns[0].role != "assistant":
            self.has_question, earlier, turns = True, [*self._not_repeated(earlier, turns), *turns[:-1]], turns[-1:]
        if not earlier and not self.present.intersection(MEDIA):
            raise BadSample(AMBIGUOUS, "`chosen` has no question beside it; give the row a `prompt`, or messages")
        return [*(replace(turn, supervised=False) for turn in earlier), *turns]

    @staticmethod
    def _not_repeated(earlier: list[Turn], turns: list[Turn]) -> list[Turn]:
        spoken = {(turn.role, turn.text()) for turn in turns}
        return [turn for turn in earlier if (turn.role, turn.text()) not in spoken]

    def _captions(self) -> list[str]:
        value = self._take("text")
        entries = value if isinstance(value, list) else [value]
        return [cells.text_of(entry) for entry in entries if entry not in (None, "")]

    def _texts(self, media: list[Media]) -> list[list[Turn]]:
        """Captions or transcripts, or else plain text."""
        if not media:
            text = cells.text_of("" if (value := self._take("text")) is None else value)
            return [[Turn(PLAIN, (text,), supervised=bool(text))]]
        texts = self._captions() or [""]
        if not self._column("file_name") and any(PLACEHOLDERS[item.kind] in text for item in media for text in texts):
            return [[Turn(PLAIN, (text,), supervised=True)] for text in texts]
        self.notes.append(notes.CAPTIONS)
        if "text" not in self.present:
            self.notes.append(notes.UNTITLED)
        return [[Turn("user", (self.schema.prompt or "",)), *self._with_thought(_answer(text))] for text in texts]

    def _media(self) -> list[Media]:
        if len(self.keys.names) == 1 and self.present.isdisjoint((*MEDIA, "video")):
            return []
        if self._column("video"):
            raise BadSample("unsupported media", "it has a video; images and audio are read")
        media = [Media(reference, kind) for kind in (IMAGE, AUDIO) for reference in self._references(kind)]
        in_manifest = all(item.kind != AUDIO for item in media) and self._column("audio_filepath")
        if in_manifest:
            media += [Media(reference, AUDIO) for reference in self.messages.references(self._take("audio_filepath"))]
        if not media:
            media = [Media(reference, self.files.kind_of(reference)) for reference in self._file_names()]
        if any(item.kind == AUDIO for item in media):
            offset, duration = self._stretch(bool(in_manifest))
            media = [replace(item, offset=offset, duration=duration) if item.kind == AUDIO else item for item in media]
        return media

    def _references(self, kind: str) -> list[str]:
        """Those of the kind's own column, and then of numbered ones, such as `image_2`."""
        matches = filter(None, map(NUMBERED_MEDIUM.fullmatch, self.keys.values.keys() - self.schema.named))
        numbered = sorted((int(match[2]), match[0]) for match in matches if match[1] == kind)
        values = [self._take(kind), *(self.keys.take(name) for _, name in numbered)]
        return [reference for value in values if value is not None for reference in self.messages.references(value)]

    def _file_names(self) -> list[str]:
        if (names := self._take("file_name")) is not None:
            return self.messages.references(names)
        path = self.keys.values.get("path")
        if not isinstance(path, str) or not looks_like_media(path) or "path" in self.schema.named:
            return []
        self.keys.take("path")
        in_clips = f"clips/{path}"  # where Common Voice keeps them
        return [in_clips if not self.files.exists(path) and self.files.exists(in_clips) else path]

    def _stretch(self, in_manifest: bool) -> tuple[float, float | None]:
        """The offset and duration of the row's clips. They count in NeMo's manifests, and where the recipe says so."""
        asked_for = any(self.schema.chosen.get(meaning) for meaning in TIMES)
        read = TIMES if asked_for else ("offset", "duration") if in_manifest else ()
        times = {meaning: cells.seconds_of(self._take(meaning), meaning) for meaning in read}
        offset, end = times.get("start") or times.get("offset") or 0.0, times.get("end")
        if end is None:
            return offset, times.get("duration") or None
        if end <= offset:
            raise BadSample("not a time", f"the clip ends at {end:g} s, but begins at {offset:g} s")
        return offset, end - offset

    def _doubts(self, conversation: Conversation) -> Doubts:
        replaced = (COLUMNS[meaning] for meaning in self.schema.chosen if self._column(meaning))
        return Doubts(
            conversation,
            self.keys.unread,
            self.question,
            self.schema.columns,
            displaced=frozenset(name for names in replaced for name in names),
            has_question=self.has_question,
            is_reply=self._has_answer_column(),
            is_alpaca={"instruction", "output"} <= self.keys.names,
        )


def _answer(text: str) -> list[Turn]:
    return [Turn("assistant", (text,), supervised=True)]


def _commonest(answers: Any) -> str:
    """Of several people's answers, as VQA and SQuAD list them. Of equally common ones, the first."""
    if isinstance(answers, dict) and "text" in answers:
        answers = answers["text"]
    answers = cells.decoded(answers) if isinstance(answers, str) else answers
    entries = answers if isinstance(answers, list) else [answers]
    values = (own.get("answer", own.get("text", own)) if isinstance(own, dict) else own for own in entries)
    texts = [cells.json_or_text(value) for value in values if value is not None]
    if not texts:
        raise BadSample(notes.UNSUPERVISED, "its list of answers is empty")
    return Counter(texts).most_common(1)[0][0]

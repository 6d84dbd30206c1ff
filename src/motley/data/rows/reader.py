"""From a row to its conversations. The shapes that rows come in are told apart by their columns."""

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from motley.data import limits
from motley.data.conversation import PLACEHOLDERS, PLAIN, Conversation, Media, Turn, conversation_of
from motley.data.index import notes
from motley.data.problems import BadSample
from motley.data.rows import cells
from motley.data.rows.ambiguity import AMBIGUOUS, UnreadColumns
from motley.data.rows.media import MEDIA_MEANINGS, VIDEO_MEANINGS, MediaFiles, listed_media, with_video_columns
from motley.data.rows.messages import MessageReader, is_message, tools_of
from motley.data.rows.nested import flattened
from motley.data.rows.pairs import token_values, with_shared_prompt
from motley.data.rows.schema import RowCells, RowSchema
from motley.errors import excerpt
from motley.recipe.columns import COLUMNS

ANSWER_MEANINGS = ("completion", "answers", "chosen")
CHAT_MEANINGS = ("messages", "texts", "prompt", "input", *ANSWER_MEANINGS)
SHAPE_MEANINGS = frozenset(("text", *CHAT_MEANINGS, *MEDIA_MEANINGS))  # a row needs at least one of these
ANY_FILES = MediaFiles()


class Passage(NamedTuple):
    """A row that is a stretch of one long plain text."""

    text: str
    before: str  # the end of the stretch before it, if there is one
    is_last: bool


class Reading(NamedTuple):
    conversations: list[Conversation]  # several for a row with several captions
    notes: list[str]  # see `index/notes.py`
    unread_keys: set[str]  # within its turns and parts


def read_row(row: Any, schema: RowSchema, files: MediaFiles = ANY_FILES) -> Reading:
    """Raises `BadSample` for a row that is faulty, ambiguous or marked as undesirable."""
    if isinstance(row, Passage) and schema.as_prompts:
        raise BadSample("no prompts", "a text file is one plain text; give JSON Lines or a table with a `prompt`")
    if isinstance(row, Passage):
        return Reading([_passage(row)], [], set())
    if isinstance(row, list) and any(map(is_message, row)):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise BadSample("not a sample", f"expected an object, got {excerpt(row)}")
    return _RowReader(flattened(row, files.exists), schema, files).read()


def _passage(passage: Passage) -> Conversation:
    turns = [Turn(PLAIN, (passage.text,), supervised=True)]
    if passage.before:
        turns.insert(0, Turn(PLAIN, (passage.before,)))
    return Conversation(tuple(turns), unfinished=not passage.is_last)


class _RowReader:
    def __init__(self, fields: dict[str, Any], schema: RowSchema, files: MediaFiles) -> None:
        self.fields = fields
        self.schema = schema
        self.files = files
        self.row = RowCells(fields, schema)
        self.messages = MessageReader(schema.ignored, files.is_image)
        self.notes: list[str] = []
        self.has_question = False  # in a column or a message
        self.question_join: str | None = None  # the columns of the question, if it is not among messages

    def read(self) -> Reading:
        media = listed_media(self.row, self.messages, self.files)
        if not media and self.row.meanings.isdisjoint(SHAPE_MEANINGS):
            detail = f"its columns are {list(self.fields)}; say what they hold in data.columns"
            raise BadSample("no known shape", detail)
        if self.schema.pairs and not self.row.column("rejected"):
            raise self._not_a_pair("rejected")
        if not self.schema.as_prompts:
            self._refuse_if_undesirable()
        if self.schema.pairs:
            chosen, rejected = (self._conversation(turns, media) for turns in self._pair())
            conversations = [replace(chosen, rejected=rejected)]
        else:
            conversations = [self._conversation(turns, media) for turns in self._chats() or self._texts(media)]
        if values := {column: token_values(self.row, column) for column in self.schema.value_columns}:
            conversations = [replace(conversation, values=values) for conversation in conversations]

        if self.row.keys.unread:
            self.notes += [notes.UNREAD_COLUMN + name for name in self._unread_columns(conversations[0]).check()]
        self.notes += [notes.COLUMN + name for name in self.row.keys.names & self.schema.named]
        if self.messages.asks_to_learn_a_question:
            self.notes.append(notes.QUESTIONS_TO_LEARN)
        if self.schema.as_prompts:  # a row's captions all have the same prompt
            conversations = [_as_prompt(conversations[0])]
        return Reading(conversations, self.notes, self.messages.unread)

    def _refuse_if_undesirable(self) -> None:
        keys = self.row.keys
        name = self.row.column("desirable") or self._kto_label()
        if name and not cells.switch_of(keys.take(name), name):
            raise BadSample(notes.UNDESIRABLE, f"its `{name}` is {excerpt(keys.values[name])}")

    def _kto_label(self) -> str | None:
        """KTO's data sets judge an answer under `label`, which means that only where it holds true or false."""
        is_verdict = str(self.row.keys.values.get("label")).lower() in ("true", "false")
        if is_verdict and "label" not in self.schema.named and any(map(self.row.column, ("messages", "completion"))):
            return "label"
        return None

    def _conversation(self, turns: list[Turn], media: list[Media]) -> Conversation:
        """Adds what a row's samples share: the system prompt, the media and the tools."""
        if turns[0].role not in ("system", PLAIN) and (system := self.row.take("system")) is not None:
            turns = [Turn("system", (cells.text_of(system),)), *turns]
        if len(turns) > 1 and any(turn.role == PLAIN for turn in turns):
            raise BadSample("unsupported message", "a `pretrain` message is plain text, and must stand alone")
        conversation = conversation_of(turns, media)
        if not self.row.meanings.isdisjoint(VIDEO_MEANINGS):
            conversation = with_video_columns(conversation, self.row)
        characters = sum(map(len, conversation.texts()))
        if characters > limits.TEXT_CHARACTERS:
            detail = f"{characters:,} characters are over the limit of {limits.TEXT_CHARACTERS:,}"
            raise BadSample("text too large", detail)
        if not conversation.plain and (tools := cells.decoded_object(self.row.take("tools"))):
            conversation = replace(conversation, tools=tools_of(tools))
        if self.question_join and len(turns) == 2:
            conversation = replace(conversation, paired=True)
        return conversation

    def _chats(self) -> list[list[Turn]]:
        """The turns of each chat that the row gives. A caption or a plain text gives none."""
        turns = self._listed_turns("messages")
        from_messages = bool(turns)
        if not from_messages:
            turns = self._listed_turns("texts") + self._listed_turns("history") + self._question()
        self.has_question = bool(turns)

        ends_with_answer = bool(turns) and turns[-1].role in ("assistant", PLAIN)
        if ends_with_answer and (from_messages or not self._has_answer_column()):
            return [turns]
        if (chosen := self.row.take("chosen")) is not None:
            return [self._with_chosen(turns, chosen)]
        if answers := self._answers():
            return [turns + self._with_thought(answer) for answer in answers]
        if turns:
            return [turns]
        is_empty_chat = "text" not in self.row.meanings and not self.row.meanings.isdisjoint(CHAT_MEANINGS)
        return [[Turn("user", ())]] if is_empty_chat else []

    def _pair(self) -> tuple[list[Turn], list[Turn]]:
        """The turns of both sides. Without `chosen`, the better answer ends the messages or is the completion."""
        turns = self._listed_turns("messages") or self._listed_turns("history") + self._question()
        self.has_question = True
        ends_with_answer = bool(turns) and turns[-1].role == "assistant"
        is_from_messages = ends_with_answer and self.row.column("messages")
        prompt = turns[:-1] if is_from_messages else turns
        if (answer := self.row.take("chosen")) is not None:
            chosen = self._with_chosen(prompt, answer)
        elif "chosen" in self.row.meanings:  # an empty cell: no other answer stands in for it
            raise self._not_a_pair("chosen")
        elif is_from_messages:
            chosen = turns
        elif (answer := self.row.take("completion")) is not None:
            chosen = self._with_chosen(prompt, answer)
        else:
            raise self._not_a_pair("chosen")
        return with_shared_prompt(chosen, self._with_chosen(prompt, self.row.take("rejected")))

    def _not_a_pair(self, side: str) -> BadSample:
        if self.row.column("desirable") or self._kto_label():
            return BadSample("not a pair", "it judges one answer, but the objective needs `chosen` and `rejected`")
        return BadSample("not a pair", f"its `{side}` answer is missing or empty, and the objective needs both")

    def _has_answer_column(self) -> bool:
        return any(map(self.row.column, ANSWER_MEANINGS))

    def _listed_turns(self, meaning: str) -> list[Turn]:
        value = self.row.take(meaning)
        return [] if value is None else self.messages.turns(cells.list_of(value, meaning))

    def _question(self) -> list[Turn]:
        """The turns of `prompt`, with Alpaca's `input` behind its text."""
        prompt = self.row.take("prompt")
        if isinstance(prompt, list):
            return _as_context(self.messages.turns(prompt))
        texts = [cells.text_of(value) for value in (prompt, self.row.take("input")) if value is not None]
        if not texts:
            return []
        column = self.row.column("prompt") or self.row.column("input")
        self.question_join = self.row.join("prompt") or f"{{{column}}}"
        return self.messages.turns([{"role": "user", "content": "\n".join(texts)}])

    def _answers(self) -> list[list[Turn]]:
        """The turns of each answer in the row's columns."""
        if (completion := self.row.take("completion")) is not None:
            return [self._completion(completion)]
        listed = cells.decoded(self.row.take("answers"))
        if _are_calls(listed):  # as in xLAM
            return [self.messages.turns([{"role": "assistant", "tool_calls": listed}])]
        if listed is not None:
            return [_answer("" if self.schema.as_prompts else _commonest(listed))]
        return [_answer(text) for text in self._captions()] if self.has_question else []

    def _completion(self, value: Any) -> list[Turn]:
        if is_message(cells.as_list(value)[0]):
            return self.messages.turns(cells.as_list(value))
        is_called_answer = self.row.column("completion") == "answer" and "completion" not in self.schema.chosen
        if not (is_called_answer and isinstance(value, list)):
            return _answer(cells.json_or_text(value))
        all_differ = len(set(map(str, value))) == len(value)
        if all_differ and len(value) > 1:
            raise BadSample(
                AMBIGUOUS,
                "`answer` is a list, which may be one answer or several people's. To learn it as JSON, set "
                "`data.columns: {completion: answer}`. To learn the commonest, set `data.columns: {answers: answer}`",
            )
        return _answer(_commonest(value))

    def _with_thought(self, answer: list[Turn]) -> list[Turn]:
        """Gives the answer the reasoning that the row keeps in a column."""
        *earlier, last = answer
        name = self.row.column("reasoning_content")
        if name is None or last.thought or not isinstance(self.row.keys.values[name], str):
            return answer
        return [*earlier, replace(last, thought=cells.text_of(self.row.take("reasoning_content")))]

    def _with_chosen(self, earlier: list[Turn], chosen: Any) -> list[Turn]:
        """One answer of a pair, which alone is learnt. As a list of messages it may repeat the question."""
        messages = cells.as_list(chosen)
        turns = self.messages.turns(messages) if is_message(messages[0]) else _answer(cells.json_or_text(chosen))
        if turns[0].role != "assistant":
            self.has_question = True
            repeated = {(turn.role, turn.text()) for turn in turns}
            earlier = [turn for turn in earlier if (turn.role, turn.text()) not in repeated] + turns[:-1]
            turns = turns[-1:]
        if not earlier and self.row.meanings.isdisjoint(MEDIA_MEANINGS):
            raise BadSample(AMBIGUOUS, "`chosen` has no question beside it; give the row a `prompt`, or messages")
        return _as_context(earlier) + turns

    def _captions(self) -> list[str]:
        return [cells.text_of(entry) for entry in cells.as_list(self.row.take("text")) if entry not in (None, "")]

    def _texts(self, media: list[Media]) -> list[list[Turn]]:
        """The turns of each caption or transcript, or else of the row's plain text."""
        if not media:
            text = cells.text_of(self.row.take("text"))
            return [[Turn(PLAIN, (text,), supervised=bool(text))]]
        texts = self._captions() or [""]
        is_interleaved = any(PLACEHOLDERS[medium.kind] in text for medium in media for text in texts)
        if is_interleaved and not self.row.column("file_name"):
            return [[Turn(PLAIN, (text,), supervised=True)] for text in texts]
        self.notes.append(notes.CAPTIONS)
        if "text" not in self.row.meanings:
            self.notes.append(notes.UNTITLED)
        question = Turn("user", (self.schema.prompt or "",))
        return [[question, *self._with_thought(_answer(text))] for text in texts]

    def _unread_columns(self, conversation: Conversation) -> UnreadColumns:
        mapped = [meaning for meaning in self.schema.chosen if self.row.column(meaning)]
        return UnreadColumns(
            self.row.keys.unread,
            conversation,
            self.schema.columns,
            displaced=frozenset(name for meaning in mapped for name in COLUMNS[meaning]),
            question_join=self.question_join,
            has_question=self.has_question,
            is_reply=self._has_answer_column(),
            is_alpaca={"instruction", "output"} <= self.row.keys.names,
            needs_answer=not self.schema.as_prompts,
        )


def _as_prompt(conversation: Conversation) -> Conversation:
    """A chat without its last answer, or a plain text that is to go on."""
    if conversation.plain:
        return replace(conversation, unfinished=True)
    if conversation.turns[-1].role != "assistant":
        return conversation
    if len(conversation.turns) == 1:
        raise BadSample("no prompt", "it has only an answer; if that is the question, name it in data.columns")
    return replace(conversation, turns=conversation.turns[:-1])


def _answer(text: str) -> list[Turn]:
    return [Turn("assistant", (text,), supervised=True)]


def _as_context(turns: list[Turn]) -> list[Turn]:
    return [replace(turn, supervised=False) for turn in turns]


def _are_calls(answers: Any) -> bool:
    first = answers[0] if isinstance(answers, list) and answers else None
    return isinstance(first, dict) and {"name", "arguments"} <= first.keys()


def _commonest(answers: Any) -> str:
    """The commonest of several people's answers, as VQA and SQuAD list them. Of equally common ones, the first."""
    if isinstance(answers, dict) and "text" in answers:
        answers = answers["text"]
    texts = []
    for entry in cells.as_list(cells.decoded(answers)):
        value = entry.get("answer", entry.get("text", entry)) if isinstance(entry, dict) else entry
        if value is not None:
            texts.append(cells.json_or_text(value))
    if not texts:
        raise BadSample(notes.UNSUPERVISED, "its list of answers is empty")
    return Counter(texts).most_common(1)[0][0]

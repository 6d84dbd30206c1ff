"""A conversation as the text that the model reads, and where its answers stand in that.

The last answer stands behind exactly the prompt that the template gives for the turns before it, and all that follows
is supervised, through its end mark. Earlier answers are supervised as they stand in that prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, groupby
from typing import Any

from motley.data.conversation import IMAGE, Conversation, Media, Part, Turn
from motley.data.index import notes
from motley.data.text.answers import AnswerWriter
from motley.data.text.dialect import ASKING, QUESTION, Dialect, call_id
from motley.data.text.history import Span, find_answers
from motley.data.text.marks import Marks
from motley.data.text.template import TEMPLATE_ERRORS, Message, Template
from motley.errors import first_line

REMEMBERED_ORDERS = 4096  # of roles, that the template is known to render in full

Tools = list[Any] | None


@dataclass(frozen=True)
class Rendered:
    text: str
    answers: list[Span]  # of characters
    conversation: Conversation  # less any turns after the last answer that the text lacks
    boundary: int | None = None  # between the prompt and the last answer, which no token may cross
    notes: list[str] = field(default_factory=list)


class ChatRenderer:
    def __init__(self, template: Template, marks: Marks, placeholders: dict[str, str], name: str) -> None:
        """`name` says in messages which template this is."""
        self.template, self.marks, self.placeholders = template, marks, placeholders
        self.dialect = Dialect.of(template, marks)
        self.writer = AnswerWriter(template, self.dialect, marks, name)
        self._takes_parts = template.takes_parts
        self._whole_orders: set[tuple[str, ...]] = set()

    def opening(self) -> str:
        """What stands before the user's first words, such as the template's own system prompt."""
        return self.template([ASKING], prompt=True).partition(QUESTION)[0]

    def has_thought(self, conversation: Conversation) -> bool:
        return any(self.writer.thought_of(turn) for turn in conversation.turns if turn.role == "assistant")

    def is_rendered(self, conversation: Conversation) -> bool:
        """Whether a plain text, or the prompt of a pair, seems to have been through a chat template already."""
        if not conversation.plain and not conversation.paired:
            return False
        text = conversation.turns[0].text()
        if (first := self.marks.any.search(text)) is None:
            return False
        header = self.dialect.prompt.strip()
        begins_with_mark = not text[: first.start()].strip() and self.marks.any.search(text, first.end())
        return bool(begins_with_mark or (self.marks.any.search(header) and header in text))

    def render(self, conversation: Conversation, prompt: bool = False) -> Rendered:
        """With `prompt`, the text ends where the assistant is to speak."""
        if conversation.plain or (self.marks.as_tokens and self.is_rendered(conversation)):
            return self._without_template(conversation)
        try:
            return self._chat(conversation, prompt)
        except TEMPLATE_ERRORS as error:
            turns = conversation.turns
            if any(turn.role == "user" for turn in turns):
                raise self.writer.refusal(f"says: {first_line(error)}") from None
        at = int(turns[0].role == "system")  # many templates want the user to speak first
        return self.render(replace(conversation, turns=(*turns[:at], Turn("user", ()), *turns[at:])), prompt)

    def _without_template(self, conversation: Conversation) -> Rendered:
        """The last turn's text, behind that of any turn before it."""
        *earlier, last = conversation.turns
        before, text = "".join(map(self._spelled, earlier)), self._spelled(last)
        if not (conversation.plain and earlier) and not (before or text).startswith(self.marks.start):
            before, text = (self.marks.start + before, text) if earlier else ("", self.marks.start + text)
        if not conversation.unfinished and not (self.marks.as_tokens and self.marks.ends_with_mark(text.rstrip())):
            text += self.marks.eos
        answers = [(len(before), len(before + text))] if last.supervised else []
        return Rendered(before + text, answers, conversation, len(before) if earlier else None)

    def _chat(self, conversation: Conversation, prompt: bool) -> Rendered:
        turns, found = self._escaped(conversation.turns), list[str]()
        tools = self._tools(conversation, found)
        render = partial(self._text, tools=tools)
        last = max((at for at, turn in enumerate(turns) if turn.supervised), default=None)
        if prompt or last is None:
            self._check_renders_all(turns, tools)
            return Rendered(render(turns, prompt=prompt), [], conversation, notes=found)
        if last == 0:  # there is no prompt to speak of
            text = render(turns)
            return Rendered(text, find_answers(turns, text, render, self.writer, found), conversation, notes=found)

        earlier, answer = turns[:last], turns[last]
        self._check_renders_all(earlier, tools)
        asking, whole = render(earlier, prompt=True), render(turns[: last + 1])
        written = self.writer.continuation(asking, whole, answer)
        self._check_answer(answer, written, found)
        spans = [(len(asking), len(asking) + len(written))]
        if any(turn.role == "assistant" for turn in earlier):
            spans = find_answers(earlier, asking, partial(render, prompt=True), self.writer, found) + spans

        # What follows the end mark is never learnt. It is kept as the template writes it, where that agrees so far.
        if last + 1 < len(turns):
            whole = render(turns)
        if not whole.startswith(asking + written):
            whole = asking + written + self.dialect.after_end
            conversation = replace(conversation, turns=conversation.turns[: last + 1])
        return Rendered(whole, spans, conversation, len(asking), found)

    def _text(self, turns: list[Turn], tools: Tools, prompt: bool = False) -> str:
        return self.template([self._message(turn) for turn in turns], prompt, tools)

    def _tools(self, conversation: Conversation, found: list[str]) -> Tools:
        if not conversation.tools:
            return None
        if not self.dialect.shows_tools and self.dialect.calls is None:
            raise self.writer.refusal(
                "cannot render tools. Give another as data.chat_template, or leave them out with `data.ignore: [tools]`"
            )
        if not self.dialect.shows_tools:  # it expects the system prompt to describe them, as DeepSeek's does
            found.append(notes.HIDDEN_TOOLS)
        return self.marks.escaped_within(conversation.tools)

    def _check_renders_all(self, turns: list[Turn], tools: Tools) -> None:
        """Some templates pass over a role that they don't know, or a system message that does not come first."""
        if (order := tuple(turn.role for turn in turns)) in self._whole_orders:
            return
        names = {at: f"{QUESTION}{at}{QUESTION}" for at, turn in enumerate(turns) if turn.role != "assistant"}
        named = [replace(turn, parts=(names[at],)) if at in names else turn for at, turn in enumerate(turns)]
        shown = set(self._text(named, tools, prompt=True).split(QUESTION))
        if (lost := next((at for at in names if str(at) not in shown), None)) is not None:
            raise self.writer.refusal(f"leaves out turn {lost + 1}, which has the role {turns[lost].role}")
        if len(self._whole_orders) < REMEMBERED_ORDERS:
            self._whole_orders.add(order)

    def _check_answer(self, answer: Turn, written: str, found: list[str]) -> None:
        """That the template has kept all of the last answer."""
        if self.writer.thought_of(answer) not in written:
            found.append(notes.SWITCHED_OFF_THOUGHTS)
        if not answer.calls:
            return
        names = [call.name for call in answer.calls]
        if any(written.count(name) < names.count(name) for name in names):
            raise self.writer.refusal(f"leaves out some of a turn's {len(names)} tool calls")
        inline = self.writer.inline(answer.text())
        if answer.text().removeprefix(inline.spelled if inline else "").strip() not in written:
            found.append(notes.DROPPED_REMARKS)

    def _escaped(self, turns: Sequence[Turn]) -> list[Turn]:
        """With special tokens' spellings kept as text, and an answer's media as their placeholders."""
        escaped = [self._escaped_turn(turn) for turn in turns]
        return _with_call_ids(escaped) if self.dialect.calls and self.dialect.calls.needs_ids else escaped

    def _escaped_turn(self, turn: Turn) -> Turn:
        if turn.role != "assistant":
            parts = tuple(self.marks.escaped(part) if isinstance(part, str) else part for part in _joined(turn.parts))
            return turn if parts == turn.parts else replace(turn, parts=parts)
        text = self._spelled(turn, in_answer=True)
        if not turn.thought and not turn.calls:
            return turn if (text,) == turn.parts else replace(turn, parts=(text,))
        calls = tuple(
            replace(call, name=self.marks.escaped(call.name), arguments=self.marks.escaped_within(call.arguments))
            for call in turn.calls
        )
        return replace(turn, parts=(text,), thought=self.marks.escaped(turn.thought), calls=calls)

    def _spelled(self, turn: Turn, in_answer: bool = False) -> str:
        return "".join(
            self.marks.escaped(part, in_answer) if isinstance(part, str) else self.placeholders[part.kind]
            for part in _joined(turn.parts)
        )

    def _message(self, turn: Turn) -> Message:
        if turn.role == "assistant":
            return self.writer.message(turn)
        message: Message = {"role": turn.role, "content": self._content(turn.parts)}
        if turn.role == "tool":
            about = {"tool_call_id": turn.call_id, "name": turn.tool_name}
            message |= {key: self.marks.escaped(value) for key, value in about.items() if value is not None}
        return message

    def _content(self, parts: tuple[Part, ...]) -> str | list[Message]:
        if len(parts) < 2 and not (parts and isinstance(parts[0], Media)):
            return str(parts[0]) if parts else ""
        has_images = any(isinstance(part, Media) and part.kind == IMAGE for part in parts)
        own_newlines = "\n" if has_images and self._takes_parts else ""  # the template writes those around an image
        return [
            {"type": "text", "text": part.strip(own_newlines)} if isinstance(part, str) else {"type": part.kind}
            for part in parts
        ]


def _joined(parts: tuple[Part, ...]) -> Sequence[Part]:
    """Neighbouring texts as one, since a special token's spelling may run across them."""
    if len(parts) < 2:
        return parts
    runs = groupby(parts, key=lambda part: isinstance(part, str))
    return [part for texts, run in runs for part in (["".join(map(str, run))] if texts else run)]


def _with_call_ids(turns: list[Turn]) -> list[Turn]:
    """Calls and results that have no id get one, in their order."""
    calls, results = map(call_id, count()), map(call_id, count())
    numbered = []
    for turn in turns:
        if turn.role == "tool":
            numbered.append(replace(turn, call_id=turn.call_id or next(results)))
        else:
            own = tuple(replace(call, id=call.id or next(calls)) for call in turn.calls)
            numbered.append(replace(turn, calls=own))
    return numbered

"""A conversation as the text that the model reads, and where its answers stand in that.

The last answer stands behind exactly the prompt that the template gives for the turns before it, and all that follows
is supervised, through its end mark. Earlier answers are supervised as they stand in that prompt.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, groupby
from typing import Any

from motley.data.conversation import Call, Conversation, Media, Part, Turn, with_user_turn
from motley.data.index import notes
from motley.data.media.modality import IMAGE
from motley.data.text.answers import AnswerWriter
from motley.data.text.dialect import QUESTION, QUESTION_MESSAGE, Dialect, call_id
from motley.data.text.history import Span, find_answers
from motley.data.text.marks import Marks
from motley.data.text.template import TEMPLATE_ERRORS, Message, Template
from motley.errors import first_line
from motley.schedule.media_layout import MediaTokens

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
    def __init__(
        self, template: Template, marks: Marks, media: Mapping[str, MediaTokens], name: str, is_published: bool = False
    ) -> None:
        """`name` says in messages which template this is. A published VLM gets its texts as they are."""
        self.template = template
        self.marks = marks
        self.media = media
        self.dialect = Dialect.of(template, marks)
        self.writer = AnswerWriter(template, self.dialect, marks, name)
        self._strips_line_breaks = template.takes_parts and not is_published
        self._complete_orders: set[tuple[str, ...]] = set()

    def preamble(self) -> str:
        """What stands before the user's first words, such as the template's own system prompt."""
        return self.template([QUESTION_MESSAGE], prompt=True).partition(QUESTION)[0]

    def cue(self) -> str:
        """What stands between the user's last words and the answer."""
        return self.template([QUESTION_MESSAGE], prompt=True).rpartition(QUESTION)[2]

    def has_thought(self, conversation: Conversation) -> bool:
        return any(self.writer.thought_of(turn) for turn in conversation.turns if turn.role == "assistant")

    def is_rendered(self, conversation: Conversation) -> bool:
        """Whether a plain text, or the prompt of a pair, seems to have been through a chat template already."""
        if not conversation.plain and not conversation.paired:
            return False
        text = conversation.turns[0].text()
        first_mark = self.marks.any.search(text)
        if first_mark is None:
            return False
        begins_with_mark = not text[: first_mark.start()].strip()
        if begins_with_mark and self.marks.any.search(text, first_mark.end()):
            return True
        generation_prompt = self.dialect.prompt.strip()
        return generation_prompt in text and self.marks.any.search(generation_prompt) is not None

    def render(self, conversation: Conversation, prompt: bool = False) -> Rendered:
        """With `prompt`, the text ends where the assistant is to speak."""
        if conversation.plain or (self.marks.as_tokens and self.is_rendered(conversation)):
            return self._without_template(conversation)
        try:
            return self._with_template(conversation, prompt)
        except TEMPLATE_ERRORS as error:
            if any(turn.role == "user" for turn in conversation.turns):
                raise self.writer.refusal(f"says: {first_line(error)}") from None
        # Many templates want the user to speak first.
        return self.render(replace(conversation, turns=tuple(with_user_turn(conversation.turns))), prompt)

    def _without_template(self, conversation: Conversation) -> Rendered:
        """The last turn's text behind that of any turn before it, between the start token and the end token."""
        *earlier, last = conversation.turns
        context = "".join(map(self._spelled, earlier))
        text = self._spelled(last)
        continues_a_text = conversation.plain and bool(earlier)
        if not continues_a_text and not (context or text).startswith(self.marks.start):
            if earlier:
                context = self.marks.start + context
            else:
                text = self.marks.start + text
        has_end = self.marks.as_tokens and self.marks.ends_with_mark(text.rstrip())
        if not has_end and not conversation.unfinished:
            text += self.marks.eos
        answers = [(len(context), len(context) + len(text))] if last.supervised else []
        return Rendered(context + text, answers, conversation, boundary=len(context) if earlier else None)

    def _with_template(self, conversation: Conversation, as_prompt: bool) -> Rendered:
        noted: list[str] = []
        turns = self._prepared(conversation.turns)
        tools = self._tools(conversation, noted)
        render = partial(self._text, tools=tools)
        last = max((number for number, turn in enumerate(turns) if turn.supervised), default=None)
        if as_prompt or last is None:
            self._check_renders_every_turn(turns, tools)
            return Rendered(render(turns, prompt=as_prompt), [], conversation, notes=noted)
        if last == 0:  # an answer alone has no prompt
            text = render(turns)
            return Rendered(text, find_answers(turns, text, render, self.writer, noted), conversation, notes=noted)

        earlier = turns[:last]
        answer = turns[last]
        self._check_renders_every_turn(earlier, tools)
        prompt = render(earlier, prompt=True)
        whole = render([*earlier, answer])
        continuation = self.writer.continuation(prompt, whole, answer)
        self._check_keeps_answer(answer, continuation, noted)
        spans = [(len(prompt), len(prompt) + len(continuation))]
        if any(turn.role == "assistant" for turn in earlier):
            spans = find_answers(earlier, prompt, partial(render, prompt=True), self.writer, noted) + spans

        # What follows the end mark is never learnt. It is kept as the template writes it, where that agrees so far.
        if last + 1 < len(turns):
            whole = render(turns)
        if not whole.startswith(prompt + continuation):
            whole = prompt + continuation + self.dialect.after_end
            conversation = replace(conversation, turns=conversation.turns[: last + 1])
        return Rendered(whole, spans, conversation, boundary=len(prompt), notes=noted)

    def _text(self, turns: list[Turn], tools: Tools, prompt: bool = False) -> str:
        return self.template([self._message(turn) for turn in turns], prompt, tools)

    def _tools(self, conversation: Conversation, noted: list[str]) -> Tools:
        if not conversation.tools:
            return None
        if not self.dialect.shows_tools and self.dialect.calls is None:
            cure = "Give another as data.chat_template, or leave them out with `data.ignore: [tools]`"
            raise self.writer.refusal(f"cannot render tools. {cure}")
        if not self.dialect.shows_tools:  # it expects the system prompt to describe them, as DeepSeek's does
            noted.append(notes.HIDDEN_TOOLS)
        return self.marks.escaped_within(conversation.tools)

    def _check_renders_every_turn(self, turns: list[Turn], tools: Tools) -> None:
        """Some templates pass over a role that they don't know, or a system message that does not come first."""
        order = tuple(turn.role for turn in turns)
        if order in self._complete_orders:
            return
        numbered = [
            turn if turn.role == "assistant" else replace(turn, parts=(f"{QUESTION}{number}{QUESTION}",))
            for number, turn in enumerate(turns)
        ]
        shown = set(self._text(numbered, tools, prompt=True).split(QUESTION))
        for number, turn in enumerate(turns):
            if turn.role != "assistant" and str(number) not in shown:
                raise self.writer.refusal(f"leaves out turn {number + 1}, which has the role {turn.role}")
        if len(self._complete_orders) < REMEMBERED_ORDERS:
            self._complete_orders.add(order)

    def _check_keeps_answer(self, answer: Turn, continuation: str, noted: list[str]) -> None:
        """Refuses a last answer whose calls the template has dropped, and notes a dropped thought or text."""
        if self.writer.thought_of(answer) not in continuation:
            noted.append(notes.SWITCHED_OFF_THOUGHTS)
        if not answer.calls:
            return
        names = [call.name for call in answer.calls]
        if any(continuation.count(name) < names.count(name) for name in names):
            raise self.writer.refusal(f"leaves out some of a turn's {len(names)} tool calls")
        if self.writer.with_thought_apart(answer).text().strip() not in continuation:
            noted.append(notes.DROPPED_REMARKS)

    def _prepared(self, turns: Sequence[Turn]) -> list[Turn]:
        """The turns as this template needs them, with the spellings of special tokens kept as text."""
        prepared = [self._prepared_answer(turn) if turn.role == "assistant" else self._escaped(turn) for turn in turns]
        return _with_call_ids(prepared) if self.dialect.calls and self.dialect.calls.needs_ids else prepared

    def _escaped(self, turn: Turn) -> Turn:
        parts = tuple(self.marks.escaped(part) if isinstance(part, str) else part for part in _joined(turn.parts))
        return turn if parts == turn.parts else replace(turn, parts=parts)

    def _prepared_answer(self, turn: Turn) -> Turn:
        text = self._spelled(turn, in_answer=True)
        if turn.thought or turn.calls or turn.parts != (text,):
            calls = tuple(map(self._escaped_call, turn.calls))
            turn = replace(turn, parts=(text,), thought=self.marks.escaped(turn.thought), calls=calls)
        return self.writer.with_thought_apart(turn) if self.dialect.doubles_tags else turn

    def _escaped_call(self, call: Call) -> Call:
        return replace(call, name=self.marks.escaped(call.name), arguments=self.marks.escaped_within(call.arguments))

    def _spelled(self, turn: Turn, in_answer: bool = False) -> str:
        """A turn as one escaped text, with placeholders for its media."""
        return "".join(
            self.marks.escaped(part, in_answer) if isinstance(part, str) else self.media[self._shown_as(part)].spelled
            for part in _joined(turn.parts)
        )

    def _shown_as(self, medium: Media) -> str:
        return medium.kind if medium.kind in self.media else IMAGE

    def _message(self, turn: Turn) -> Message:
        if turn.role == "assistant":
            return self.writer.message(turn)
        message: Message = {"role": turn.role, "content": self._content(turn.parts)}
        if turn.call_id is not None:
            message["tool_call_id"] = self.marks.escaped(turn.call_id)
        if turn.tool_name is not None:
            message["name"] = self.marks.escaped(turn.tool_name)
        return message

    def _content(self, parts: tuple[Part, ...]) -> str | list[Message]:
        """A text, or parts as a server gets them. The template's adapter brings either into the form that it needs."""
        if not parts:
            return ""
        if len(parts) == 1 and isinstance(parts[0], str):
            return parts[0]
        has_images = any(isinstance(part, Media) and self._shown_as(part) == IMAGE for part in parts)
        stripped = "\n" if has_images and self._strips_line_breaks else ""  # the template writes those around an image
        return [
            {"type": "text", "text": part.strip(stripped)} if isinstance(part, str) else {"type": self._shown_as(part)}
            for part in parts
        ]


def _joined(parts: tuple[Part, ...]) -> Sequence[Part]:
    """Neighbouring texts as one, since a special token's spelling may run across them."""
    if len(parts) < 2:
        return parts
    joined: list[Part] = []
    for is_text, run in groupby(parts, key=lambda part: isinstance(part, str)):
        neighbours = list(run)
        joined += ["".join(map(str, neighbours))] if is_text else neighbours
    return joined


def _with_call_ids(turns: list[Turn]) -> list[Turn]:
    """Calls and results that have no id get one, in their order."""
    call_ids = map(call_id, count())
    result_ids = map(call_id, count())
    numbered = []
    for turn in turns:
        if turn.role == "tool":
            numbered.append(replace(turn, call_id=turn.call_id or next(result_ids)))
        else:
            calls = tuple(replace(call, id=call.id or next(call_ids)) for call in turn.calls)
            numbered.append(replace(turn, calls=calls))
    return numbered

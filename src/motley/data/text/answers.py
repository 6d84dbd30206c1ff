"""An assistant's turn as a message for the template, and as all that the model must write after its prompt."""

import re
from dataclasses import replace
from typing import NamedTuple

from motley.data.conversation import Turn
from motley.data.problems import BadSample
from motley.data.text.dialect import (
    ASKING,
    CLOSING_TAG,
    OPENING_TAG,
    THOUGHT,
    THOUGHT_KEYS,
    Dialect,
    after_question,
    shared_start,
)
from motley.data.text.marks import Marks
from motley.data.text.template import Message, Template

REFUSED = "refused by the chat template"
_INLINE_THOUGHT = re.compile(rf"\s*(?:{OPENING_TAG})?(.*?){CLOSING_TAG}\s*", re.DOTALL)


class Inline(NamedTuple):
    """A thought that stands in an answer's text, between tags."""

    spelled: str  # with the tags, and the white space after them
    thought: str


class AnswerWriter:
    """The turns that it is given have one text, in which special tokens' spellings are escaped already."""

    def __init__(self, template: Template, dialect: Dialect, marks: Marks, name: str) -> None:
        """`name` says in messages which template this is."""
        self.template, self.dialect, self.marks, self.name = template, dialect, marks, name

    def refusal(self, problem: str) -> BadSample:
        return BadSample(REFUSED, f"{self.name} {problem}")

    def inline(self, text: str) -> Inline | None:
        """Tags are a thought only to a template that knows them."""
        if not self.dialect.knows_tags or CLOSING_TAG not in text:
            return None
        match = _INLINE_THOUGHT.match(text)
        return Inline(match[0], match[1].strip()) if match else None

    def thought_of(self, turn: Turn) -> str:
        inline = None if turn.thought else self.inline(turn.text())
        return inline.thought if inline else turn.thought.strip()

    def message(self, turn: Turn) -> Message:
        message: Message = {"role": "assistant", "content": turn.text()}
        if turn.calls:
            if self.dialect.calls is None:
                raise self.refusal("cannot render tool calls. Give another as data.chat_template")
            message = self.dialect.calls.message(turn.text(), turn.calls)
        if turn.thought:
            message[self.dialect.thought_key or THOUGHT_KEYS[0]] = turn.thought
        return message

    def continuation(self, prompt: str, whole: str, turn: Turn) -> str:
        """What follows the prompt, through the end mark. `whole` is the template's text of the chat with this answer.

        Mostly that begins with the prompt. Where it does not, or lacks the thought, the answer is put together here.
        """
        if turn.thought and not self.dialect.has_thoughts:
            raise self.refusal(
                "has no place for reasoning. Give another as data.chat_template, or leave it out with data.ignore"
            )
        rest = self._fitting(prompt, prompt, whole, turn)
        if rest is None:
            rest = self._fitting(prompt, self.dialect.prompt, self._alone(turn), turn)
        if rest is None:
            rest = self._composed(prompt, turn)
        rest = rest.removesuffix(self.dialect.after_end)
        if turn.calls and not self.marks.ends_with_mark(rest.rstrip()):
            return rest + (self.dialect.unwritten_end or self.marks.eos)
        return rest.rstrip() if turn.calls else rest + self.dialect.unwritten_end

    def _alone(self, turn: Turn) -> str:
        """As the answer to one short question."""
        return after_question(self.template([ASKING, self.message(turn)]))

    def _is_open(self, prompt: str) -> bool:
        """Whether the prompt has begun a thought."""
        return self.dialect.frame is not None and prompt[-100:].rstrip().endswith(self.dialect.frame.opener.strip())

    def _is_closed(self, prompt: str) -> bool:
        return self.dialect.frame is not None and prompt[-100:].rstrip().endswith(self.dialect.frame.closer.strip())

    def _fitting(self, prompt: str, beginning: str, whole: str, turn: Turn) -> str | None:
        """What follows `beginning` in `whole`, if the model could write that after `prompt`."""
        if not whole.startswith(beginning):
            return None
        rest, frame = whole[len(beginning) :], self.dialect.frame
        if self.thought_of(turn) not in rest:
            return None
        if frame and self._is_open(prompt):
            closes = frame.closer.strip() in rest and not rest.lstrip().startswith(frame.opener.strip())
            return rest if closes else None
        if self.inline(turn.text()) and (CLOSING_TAG in rest) == self._is_closed(prompt):
            return None  # the template has cut the tags off, or the prompt has written them already
        return rest

    def _composed(self, prompt: str, turn: Turn) -> str:
        inline = None if turn.thought else self.inline(turn.text())
        bare = replace(turn, thought="", parts=(turn.text().removeprefix(inline.spelled) if inline else turn.text(),))
        thought, frame = self.thought_of(turn), self.dialect.frame
        if self.dialect.thought_key and not self._is_closed(prompt) and (thought or self._is_open(prompt)):
            written = self._alone(replace(bare, thought=THOUGHT))
            if written.startswith(self.dialect.prompt) and THOUGHT in written:
                return written.removeprefix(self.dialect.prompt).replace(THOUGHT, thought, 1)
        body = self._body(bare)
        if frame is None or self._is_closed(prompt) or not (thought or inline or self._is_open(prompt)):
            return body
        head = inline.spelled.lstrip() if inline else frame.opener + thought + frame.closer
        head = head if head.startswith(frame.opener.strip()) else frame.opener + head
        if self._is_open(prompt):
            head = head.removeprefix(frame.opener.strip()).removeprefix(prompt[len(prompt.rstrip()) :])
        return head + body

    def _body(self, turn: Turn) -> str:
        """The answer without the opening of its turn."""
        written = self._alone(turn)
        start = shared_start(written, self.dialect.opening)
        cut_mark = next((mark for mark in self.marks.any.finditer(written) if mark.start() < start < mark.end()), None)
        return written[cut_mark.start() if cut_mark else start :]

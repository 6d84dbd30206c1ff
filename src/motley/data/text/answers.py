"""An assistant's turn as a message for the template, and as all that the model must write after its prompt."""

import re
from dataclasses import replace
from typing import NamedTuple

from motley.data.conversation import Turn
from motley.data.problems import BadSample
from motley.data.text.dialect import (
    CLOSING_TAG,
    OPENING_TAG,
    QUESTION_MESSAGE,
    THOUGHT,
    THOUGHT_KEYS,
    Dialect,
    after_question,
    common_prefix_length,
)
from motley.data.text.marks import Marks
from motley.data.text.template import Message, Template

REFUSED = "refused by the chat template"
PROMPT_TAIL = 100  # characters at a prompt's end in which a thought's tag is looked for
_INLINE_THOUGHT = re.compile(rf"\s*(?:{OPENING_TAG})?(.*?){CLOSING_TAG}\s*", re.DOTALL)


class InlineThought(NamedTuple):
    """A thought that stands at the beginning of an answer's text, between tags."""

    spelled: str  # with the tags, and the white space after them
    thought: str


class AnswerWriter:
    """Writes answers in one template's dialect.

    The turns that it is given have one text each, in which the spellings of special tokens are escaped already.
    """

    def __init__(self, template: Template, dialect: Dialect, marks: Marks, name: str) -> None:
        """`name` says in messages which template this is."""
        self.template = template
        self.dialect = dialect
        self.marks = marks
        self.name = name

    def refusal(self, problem: str) -> BadSample:
        return BadSample(REFUSED, f"{self.name} {problem}")

    def inline_thought(self, text: str) -> InlineThought | None:
        """The thought in an answer's text. Tags are a thought only to a template that knows them."""
        if not self.dialect.knows_tags or CLOSING_TAG not in text:
            return None
        match = _INLINE_THOUGHT.match(text)
        return InlineThought(match[0], match[1].strip()) if match else None

    def thought_of(self, turn: Turn) -> str:
        """An answer's thought, whether it stands apart or in the text."""
        inline = None if turn.thought else self.inline_thought(turn.text())
        return inline.thought if inline else turn.thought.strip()

    def with_thought_apart(self, turn: Turn) -> Turn:
        """Moves a thought out of the answer's text, as a server's reasoning parser would."""
        inline = None if turn.thought else self.inline_thought(turn.text())
        if inline is None:
            return turn
        return replace(turn, parts=(turn.text().removeprefix(inline.spelled),), thought=inline.thought)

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
        """What the model must write after the prompt, through the end mark.

        `whole` is the template's text of the chat with this answer, and mostly begins with the prompt. Where it does
        not, the answer is taken from a chat of its own. Where that lacks the thought too, it is put together here.
        """
        if turn.thought and not self.dialect.has_thoughts:
            cure = "Give another as data.chat_template, or leave it out with data.ignore"
            raise self.refusal(f"has no place for reasoning. {cure}")
        rest = self._rest_of(whole, prompt, prompt, turn)
        if rest is None:
            rest = self._rest_of(self._rendered_alone(turn), self.dialect.prompt, prompt, turn)
        if rest is None:
            rest = self._composed(prompt, turn)
        rest = rest.removesuffix(self.dialect.after_end)
        if not turn.calls:
            return rest + self.dialect.unwritten_end
        if self.marks.ends_with_mark(rest.rstrip()):
            return rest.rstrip()
        return rest + (self.dialect.unwritten_end or self.marks.eos)

    def _rendered_alone(self, turn: Turn) -> str:
        """The template's text behind one short question that this turn answers."""
        return after_question(self.template([QUESTION_MESSAGE, self.message(turn)]))

    def _opens_thought(self, prompt: str) -> bool:
        frame = self.dialect.frame
        return frame is not None and prompt[-PROMPT_TAIL:].rstrip().endswith(frame.opener.strip())

    def _closes_thought(self, prompt: str) -> bool:
        """Whether the prompt ends with an empty thought, as where thinking is switched off."""
        frame = self.dialect.frame
        return frame is not None and prompt[-PROMPT_TAIL:].rstrip().endswith(frame.closer.strip())

    def _rest_of(self, text: str, beginning: str, prompt: str, turn: Turn) -> str | None:
        """What follows `beginning` in `text`, if that is a whole answer which can stand behind `prompt`."""
        if not text.startswith(beginning):
            return None
        rest = text[len(beginning) :]
        if self.thought_of(turn) not in rest:
            return None
        frame = self.dialect.frame
        if frame and self._opens_thought(prompt):
            opens_again = rest.lstrip().startswith(frame.opener.strip())
            return rest if frame.closer.strip() in rest and not opens_again else None
        if self.inline_thought(turn.text()) and (CLOSING_TAG in rest) == self._closes_thought(prompt):
            return None  # the template has cut the tags off, or the prompt has written them already
        return rest

    def _composed(self, prompt: str, turn: Turn) -> str:
        """The answer behind its thought, which is empty if the prompt opens one that the turn lacks."""
        inline = None if turn.thought else self.inline_thought(turn.text())
        thought = self.thought_of(turn)
        bare = replace(self.with_thought_apart(turn), thought="")
        if self._closes_thought(prompt):
            return self._body(bare)
        is_open = self._opens_thought(prompt)
        if self.dialect.thought_key and (thought or is_open):  # the template may write the frame around a stand-in
            written = self._rendered_alone(replace(bare, thought=THOUGHT))
            if written.startswith(self.dialect.prompt) and THOUGHT in written:
                return written.removeprefix(self.dialect.prompt).replace(THOUGHT, thought, 1)

        frame = self.dialect.frame
        if frame is None or not (thought or inline or is_open):
            return self._body(bare)
        framed = inline.spelled.lstrip() if inline else frame.opener + thought + frame.closer
        if not framed.startswith(frame.opener.strip()):
            framed = frame.opener + framed
        if is_open:
            space_in_prompt = prompt[len(prompt.rstrip()) :]
            framed = framed.removeprefix(frame.opener.strip()).removeprefix(space_in_prompt)
        return framed + self._body(bare)

    def _body(self, turn: Turn) -> str:
        """The answer without the opening of its turn."""
        written = self._rendered_alone(turn)
        start = common_prefix_length(written, self.dialect.opening)
        for mark in self.marks.any.finditer(written):
            if mark.start() < start < mark.end():  # two special tokens that begin alike
                return written[mark.start() :]
        return written[start:]

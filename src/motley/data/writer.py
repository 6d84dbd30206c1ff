"""A conversation as the text that the model reads, and where its answers stand in that."""

import re
from collections.abc import Sequence
from itertools import accumulate, groupby

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from motley.data import template as templates
from motley.data.conversation import IMAGE, Conversation, Media, Part, Turn
from motley.data.problems import BadSample
from motley.data.template import Message
from motley.errors import first_line

# Both are made of Unicode's noncharacters, which are set aside for a program's own use.
BREAK = "\ufdd0\ufdd1\ufdd2"  # a token put inside a special token's spelling and dropped again, so it stays text
ANSWER = "\ufdd3\ufdd4\ufdd5"  # stands in for an answer, to see where the template puts it

FRAMES = 256  # orders of roles whose frame is remembered
REFUSED = "refused by the chat template"

Span = tuple[int, int]


class Writer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str, placeholders: dict[str, str]) -> None:
        self.placeholders, self._takes_parts = placeholders, templates.takes_parts(template)
        self._renderer = templates.Renderer(tokenizer, template, placeholders)
        self._special = re.compile("|".join(map(re.escape, [*templates.end_marks(tokenizer), *placeholders.values()])))
        self._start, self._end = templates.start_mark(tokenizer), tokenizer.eos_token or ""
        self._frames: dict[tuple[str, ...], list[str]] = {}

    def opening(self) -> str:
        """What stands before the user's first words, such as the template's own system prompt."""
        return self._frame([_text_message(role, "") for role in ("user", "assistant")])[0]

    def write(self, conversation: Conversation, prompt: bool) -> tuple[str, list[Span]]:
        """With the spans of the supervised characters."""
        if not conversation.plain:
            return self._chat(conversation, prompt)
        text = self._start + self._spelled(conversation.turns[0]) + self._end
        return text, [(0, len(text))] * conversation.turns[0].supervised

    def _chat(self, conversation: Conversation, prompt: bool) -> tuple[str, list[Span]]:
        turns = conversation.turns
        messages = [self._message(turn) for turn in turns]
        try:
            text = self._render(messages, prompt)
        except BadSample:
            if any(turn.role == "user" for turn in turns):
                raise
            at = int(turns[0].role == "system")  # many templates want the user to speak first
            return self._chat(Conversation((*turns[:at], Turn("user", ()), *turns[at:])), prompt)
        answers = [at for at, turn in enumerate(turns) if turn.supervised and not prompt]
        return text, self._find_answers(messages, answers, text)

    def _escaped(self, text: str) -> str:
        return self._special.sub(lambda match: match[0][0] + BREAK + match[0][1:], text)

    def _spelled(self, turn: Turn) -> str:
        parts = _joined(turn.parts)
        return "".join(self._escaped(p) if isinstance(p, str) else self.placeholders[p.kind] for p in parts)

    def _message(self, turn: Turn) -> Message:
        if turn.role == "assistant":
            return _text_message(turn.role, self._spelled(turn))
        has_images = any(isinstance(part, Media) and part.kind == IMAGE for part in turn.parts)
        own_newlines = "\n" * (has_images and self._takes_parts)
        parts = [
            {"type": "text", "text": self._escaped(p.strip(own_newlines))} if isinstance(p, str) else {"type": p.kind}
            for p in _joined(turn.parts) or [""]
        ]
        return {"role": turn.role, "content": parts}

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        try:
            return self._renderer(messages, prompt)
        except (TemplateError, ValueError, TypeError) as error:
            raise BadSample(REFUSED, first_line(error)) from None

    def _around(self, messages: list[Message], answers: list[int]) -> list[str]:
        """The text before, between and after these answers."""
        masked = [_text_message(own["role"], ANSWER) if at in answers else own for at, own in enumerate(messages)]
        return self._render(masked).split(ANSWER)

    def _frame(self, messages: list[Message]) -> list[str]:
        """The text around all turns."""
        if (frame := self._frames.get(roles := tuple(message["role"] for message in messages))) is None:
            frame = self._around(messages, list(range(len(messages))))
            if len(self._frames) < FRAMES:
                self._frames[roles] = frame
        return frame

    def _find_answers(self, messages: list[Message], answers: list[int], text: str) -> list[Span]:
        """Spans of characters. A template mostly puts the same frame around any texts, so that is tried first."""
        if self._renderer.flattens:
            frame, written = self._frame(messages), list(map(self._renderer.text_of, messages))
            if spans := _spans_in(text, frame, written):
                return [(spans[at][0], self._through_mark(text, spans[at][1], len(frame[at + 1]))) for at in answers]
        contents = [messages[at]["content"][0]["text"] for at in answers]
        frame = self._around(messages, answers) if answers else [text]
        if (spans := _spans_in(text, frame, contents)) is not None:
            pairs = zip(spans, frame[1:], strict=True)
            return [(start, self._through_mark(text, stop, len(after))) for (start, stop), after in pairs]
        rewritten = zip(answers, contents, strict=True)
        return [span for at, content in rewritten if (span := self._find_rewritten(messages, at, content, text))]

    def _find_rewritten(self, messages: list[Message], answer: int, content: str, text: str) -> Span | None:
        """The answer is what changes when something else stands in its place."""
        before, *others = self._around(messages, [answer])
        if not others:
            return None  # the template leaves this turn out
        start = _shared(text, before)
        following = _shared(text[start:][::-1], others[-1][::-1])
        stop = len(text) - following
        if text.endswith(content, 0, stop):
            start = min(start, stop - len(content))  # its own opening, such as <think>, looked like the template's
        return start, self._through_mark(text, stop, following)

    def _through_mark(self, text: str, stop: int, room: int) -> int:
        mark = self._special.search(text, stop, stop + room)
        return mark.end() if mark else stop


def _text_message(role: str, text: str) -> Message:
    return {"role": role, "content": [{"type": "text", "text": text}]}


def _spans_in(text: str, frame: list[str], contents: list[str]) -> list[Span] | None:
    """Where the contents stand, if the text is just they between the frame's pieces, as they are or trimmed."""
    if len(frame) != len(contents) + 1:
        return None
    for written in (contents, [content.strip() for content in contents]):
        if frame[0] + "".join(map(str.__add__, written, frame[1:])) == text:
            edges = list(accumulate(len(piece) for pair in zip(frame, written, strict=False) for piece in pair))
            return list(zip(edges[::2], edges[1::2], strict=True))
    return None


def _joined(parts: tuple[Part, ...]) -> Sequence[Part]:
    """Neighbouring texts as one, since a special token's spelling may run across them."""
    if len(parts) < 2:
        return parts
    runs = groupby(parts, key=lambda part: isinstance(part, str))
    return [part for texts, run in runs for part in (["".join(map(str, run))] if texts else run)]


def _shared(one: str, other: str) -> int:
    """How many characters both begin with."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))

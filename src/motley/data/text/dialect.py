"""What a chat template does with answers, thoughts and tool calls, found by rendering small chats with it."""

import json
import os
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from motley.data.conversation import Call
from motley.data.text.marks import Marks
from motley.data.text.template import Message, Template, opening_of_next_turn

QUESTION, ANSWER, THOUGHT, ARGUMENT, PURPOSE = (f"\ufdd3{word}\ufdd4" for word in ["Q", "A", "T", "V", "P"])
ASKING: Message = {"role": "user", "content": QUESTION}
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")  # of a message, as templates call it
OPENING_TAG, CLOSING_TAG = "<think>", "</think>"
_CALL = Call("probed_tool", {"place": ARGUMENT})
_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "?"}}, "required": ["place"]}
_TOOLS = [{"type": "function", "function": {"name": _CALL.name, "description": PURPOSE, "parameters": _PARAMETERS}}]


class ThoughtFrame(NamedTuple):
    """What stands around a thought."""

    opener: str
    closer: str


class CallForm(NamedTuple):
    """How a template wants a message with calls."""

    arguments_as_json: bool  # in a text, as OpenAI sends them, and not as an object
    no_content: str | None  # the content of a message that has only calls
    needs_ids: bool

    def message(self, content: str, calls: tuple[Call, ...]) -> Message:
        entries = []
        for call in calls:
            arguments = json.dumps(call.arguments, ensure_ascii=False) if self.arguments_as_json else call.arguments
            entry: dict[str, Any] = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
            entries.append(entry if call.id is None else {"id": call.id, **entry})
        return {"role": "assistant", "content": content or self.no_content, "tool_calls": entries}


@dataclass(frozen=True)
class Dialect:
    """All texts are what follows the question, in a chat of one question and one answer."""

    prompt: str  # what the model is asked with
    opening: str  # what stands before a plain answer, which may differ from that
    end: str  # from an answer's last character through its end mark
    after_end: str  # what the template writes after that
    unwritten_end: str  # the end that a last answer needs where the template writes none
    thought_key: str | None  # under which it takes a thought
    knows_tags: bool  # whether it looks for `</think>` in an answer, or its prompt opens a thought so
    frame: ThoughtFrame | None  # for thoughts that it does not write itself
    calls: CallForm | None
    shows_tools: bool

    @staticmethod
    def of(template: Template, marks: Marks) -> "Dialect":
        prompt = after_question(template([ASKING], prompt=True))
        opening, _, tail = _answered(template, {"role": "assistant", "content": ANSWER}).partition(ANSWER)
        end = tail[: _end_of_mark(tail, marks)]
        calls = _call_form(template)
        knows_tags = CLOSING_TAG in template.text or prompt.rstrip().endswith(OPENING_TAG)
        return Dialect(
            prompt=prompt,
            opening=opening,
            end=end or opening_of_next_turn(template, marks),
            after_end=tail[len(end) :],
            unwritten_end="" if end else opening_of_next_turn(template, marks),
            thought_key=_thought_key(template, {"role": "assistant", "content": ANSWER}),
            knows_tags=knows_tags,
            frame=_tag_frame(prompt) if knows_tags else calls and _frame_before_calls(template, calls, opening),
            calls=calls,
            shows_tools=PURPOSE in template.attempt([ASKING], prompt=True, tools=_TOOLS),
        )

    @property
    def has_thoughts(self) -> bool:
        return bool(self.thought_key or self.frame)


def after_question(text: str) -> str:
    return text.rpartition(QUESTION)[2]


def _answered(template: Template, answer: Message) -> str:
    return after_question(template.attempt([ASKING, answer]))


def _end_of_mark(tail: str, marks: Marks) -> int:
    """Through the first special token, or through those right after it if only they stop a generation."""
    first = mark = marks.ends.search(tail)
    while mark and mark[0] not in marks.stops:
        mark = marks.ends.match(tail, mark.end())
    return (mark or first).end() if first else 0


def _thought_key(template: Template, answer: Message) -> str | None:
    return next((key for key in THOUGHT_KEYS if THOUGHT in _answered(template, {**answer, key: THOUGHT})), None)


def _tag_frame(prompt: str) -> ThoughtFrame:
    if prompt.endswith(OPENING_TAG):
        return ThoughtFrame(OPENING_TAG, CLOSING_TAG)
    return ThoughtFrame(f"{OPENING_TAG}\n", f"\n{CLOSING_TAG}\n\n")


def _frame_before_calls(template: Template, form: CallForm, opening: str) -> ThoughtFrame | None:
    """Some templates, as Gemma 4's, write a thought only before a call. A plain answer's has the same frame."""
    calling = form.message("", (_CALL,))
    if (key := _thought_key(template, calling)) is None:
        return None
    before, _, after = _answered(template, {**calling, key: THOUGHT}).partition(THOUGHT)
    call = _answered(template, calling).removeprefix(opening)
    if not before.startswith(opening) or not after.endswith(call):
        return None
    return ThoughtFrame(before.removeprefix(opening), after.removesuffix(call))


def _call_form(template: Template) -> CallForm | None:
    """The first whose call comes out with its name and argument. Python's own printing of an object escapes that."""
    for needs_ids, as_json, no_content in product((False, True), (False, True), ("", None)):
        form = CallForm(as_json, no_content, needs_ids)
        call = Call(_CALL.name, _CALL.arguments, call_id(0) if needs_ids else None)
        written = _answered(template, form.message("", (call,)))
        if _CALL.name in written and ARGUMENT in written:
            return form
    return None


def call_id(number: int) -> str:
    """Of nine letters and digits, as Mistral's templates demand."""
    return f"call{number:05}"


def shared_start(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071  (these are texts, and no paths)

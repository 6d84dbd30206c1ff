"""What a chat template does with answers, thoughts and tool calls, found by rendering small chats with it."""

import json
import os
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from motley.data.conversation import Call
from motley.data.text.marks import Marks
from motley.data.text.template import Message, Template, opening_of_next_turn

# The texts of the probing chats. Unicode's noncharacters keep them apart from anything that a template writes.
QUESTION = "\ufdd3Q\ufdd4"
ANSWER = "\ufdd3A\ufdd4"
THOUGHT = "\ufdd3T\ufdd4"
ARGUMENT = "\ufdd3V\ufdd4"
PURPOSE = "\ufdd3P\ufdd4"
QUESTION_MESSAGE: Message = {"role": "user", "content": QUESTION}
ANSWER_MESSAGE: Message = {"role": "assistant", "content": ANSWER}
_CALL = Call("probed_tool", {"place": ARGUMENT})
_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "?"}}, "required": ["place"]}
_TOOLS = [{"type": "function", "function": {"name": _CALL.name, "description": PURPOSE, "parameters": _PARAMETERS}}]

THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")  # of a message, as templates call it
OPENING_TAG = "<think>"
CLOSING_TAG = "</think>"


class ThoughtFrame(NamedTuple):
    """What stands around a thought."""

    opener: str
    closer: str


class CallForm(NamedTuple):
    """How a template wants a message with tool calls."""

    arguments_as_json: bool  # in a text, as OpenAI sends them, and not as an object
    omits_empty_content: bool  # it is never None, which `apply_chat_template` would not hand on
    needs_ids: bool

    def message(self, content: str, calls: tuple[Call, ...]) -> Message:
        message: Message = {"role": "assistant", "tool_calls": [self._entry(call) for call in calls]}
        if content or not self.omits_empty_content:
            message["content"] = content
        return message

    def _entry(self, call: Call) -> dict[str, Any]:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.arguments_as_json else call.arguments
        entry = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return entry if call.id is None else {"id": call.id, **entry}


@dataclass(frozen=True)
class Dialect:
    """A template's habits. Its texts are taken from behind the question, in a chat of one question and one answer."""

    prompt: str  # the generation prompt
    opening: str  # what stands before a plain answer, which may differ from that prompt
    end: str  # from an answer's last character through its end mark
    after_end: str  # what the template writes after that
    unwritten_end: str  # the end mark that a last answer needs where the template writes none
    thought_key: str | None  # under which it takes a thought
    knows_tags: bool  # whether it writes or looks for `</think>`, or its prompt opens a thought with `<think>`
    doubles_tags: bool  # whether it writes its own tags even around an answer that has them already
    frame: ThoughtFrame | None  # for thoughts that it does not write itself
    calls: CallForm | None  # None if it cannot render them
    shows_tools: bool

    @staticmethod
    def of(template: Template, marks: Marks) -> "Dialect":
        prompt = after_question(template([QUESTION_MESSAGE], prompt=True))
        opening, _, tail = _answered(template, ANSWER_MESSAGE).partition(ANSWER)
        end = tail[: _end_of_mark(tail, marks)]
        unwritten_end = "" if end else opening_of_next_turn(template, marks)
        thought_key = _thought_key(template, ANSWER_MESSAGE)
        knows_tags = CLOSING_TAG in template.text or prompt.rstrip().endswith(OPENING_TAG)
        calls = _call_form(template)
        frame = None
        if knows_tags:
            frame = _tag_frame(prompt)
        elif calls:
            frame = _frame_before_calls(template, calls, opening)
        return Dialect(
            prompt=prompt,
            opening=opening,
            end=end or unwritten_end,
            after_end=tail[len(end) :],
            unwritten_end=unwritten_end,
            thought_key=thought_key,
            knows_tags=knows_tags,
            doubles_tags=knows_tags and _doubles_tags(template),
            frame=frame,
            calls=calls,
            shows_tools=PURPOSE in template.attempt([QUESTION_MESSAGE], prompt=True, tools=_TOOLS),
        )

    @property
    def has_thoughts(self) -> bool:
        return bool(self.thought_key or self.frame)

    @property
    def leading_space(self) -> str:
        """White space that the model must write before an answer, as behind the prompt `Assistant:`."""
        rest = self.opening.removeprefix(self.prompt)
        return rest if self.opening.startswith(self.prompt) and rest.isspace() else ""


def after_question(text: str) -> str:
    return text.rpartition(QUESTION)[2]


def _answered(template: Template, answer: Message) -> str:
    return after_question(template.attempt([QUESTION_MESSAGE, answer]))


def _end_of_mark(tail: str, marks: Marks) -> int:
    """Where the end mark ends: behind the first special token, or behind the next if only that stops a generation."""
    first = marks.ends.search(tail)
    if first is None:
        return 0
    mark = marks.ends.match(tail, first.start())
    while mark and mark[0] not in marks.stops:
        mark = marks.ends.match(tail, mark.end())
    return (mark or first).end()


def _thought_key(template: Template, answer: Message) -> str | None:
    return next((key for key in THOUGHT_KEYS if THOUGHT in _answered(template, {**answer, key: THOUGHT})), None)


def _doubles_tags(template: Template) -> bool:
    tagged = {"role": "assistant", "content": OPENING_TAG + THOUGHT + CLOSING_TAG + ANSWER}
    return _answered(template, tagged).count(CLOSING_TAG) > 1


def _tag_frame(prompt: str) -> ThoughtFrame:
    if prompt.endswith(OPENING_TAG):
        return ThoughtFrame(OPENING_TAG, CLOSING_TAG)
    return ThoughtFrame(f"{OPENING_TAG}\n", f"\n{CLOSING_TAG}\n\n")


def _frame_before_calls(template: Template, form: CallForm, opening: str) -> ThoughtFrame | None:
    """Some templates, as Gemma 4's, write a thought only before a call. A plain answer's has the same frame."""
    calling = form.message("", (_CALL,))
    key = _thought_key(template, calling)
    if key is None:
        return None
    before, _, after = _answered(template, {**calling, key: THOUGHT}).partition(THOUGHT)
    call = _answered(template, calling).removeprefix(opening)
    if not before.startswith(opening) or not after.endswith(call):
        return None
    return ThoughtFrame(before.removeprefix(opening), after.removesuffix(call))


def _call_form(template: Template) -> CallForm | None:
    """The first form in which a call comes out with its name and its argument.

    A template that prints the arguments as a Python object fails this, since that escapes the noncharacters.
    """
    for needs_ids, arguments_as_json, omits_empty_content in product((False, True), repeat=3):
        form = CallForm(arguments_as_json, omits_empty_content, needs_ids)
        call = Call(_CALL.name, _CALL.arguments, call_id(0) if needs_ids else None)
        written = _answered(template, form.message("", (call,)))
        if _CALL.name in written and ARGUMENT in written:
            return form
    return None


def call_id(number: int) -> str:
    """An id of nine letters and digits, as Mistral's templates demand."""
    return f"call{number:05}"


def common_prefix_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071  (these are texts, and no paths)

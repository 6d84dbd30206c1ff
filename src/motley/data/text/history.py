"""Where earlier answers stand in a rendered chat, whatever the template has made of them.

The chat is rendered a second time with a numbered pin in each answer's thought, text and calls. A pin that is gone
shows what the template has dropped. From the others, an answer reaches as far as the chat agrees with that answer
rendered alone.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count

from motley.data.conversation import Turn
from motley.data.index import notes
from motley.data.text.answers import AnswerWriter
from motley.data.text.dialect import CLOSING_TAG, shared_start
from motley.data.text.marks import LONGEST_MARK

Span = tuple[int, int]
_PIN = re.compile("\ufdd5(\\d+)\ufdd6")


@dataclass
class _Pinned:
    """An answer with pins in it, and their numbers."""

    turn: Turn
    thought: int | None = None
    start: int | None = None  # of its text
    stop: int | None = None
    calls: list[int] = field(default_factory=list)

    @property
    def is_plain(self) -> bool:
        return self.thought is None and not self.calls


def find_answers(
    turns: list[Turn], text: str, render: Callable[[list[Turn]], str], writer: AnswerWriter, found: list[str]
) -> list[Span]:
    """The spans of characters of the supervised ones. `text` is `render(turns)`. Notes are added to `found`."""
    for inside_blanks in (False, True):  # a template that trims a text would not trim it behind a pin
        numbers = count()
        pinned = {
            at: _with_pins(turn, lambda: next(numbers), inside_blanks, writer)  # noqa: B023
            for at, turn in enumerate(turns)
            if turn.role == "assistant"
        }
        plain, places = _without_pins(
            render([pinned[at].turn if at in pinned else own for at, own in enumerate(turns)])
        )
        if plain == text:
            break
    else:
        raise writer.refusal("rewrites an earlier answer so that its place cannot be told")

    spans: list[Span] = []
    for answer in pinned.values():
        if any(call not in places for call in answer.calls):
            raise writer.refusal(f"leaves out some of a turn's {len(answer.calls)} tool calls")
        if answer.thought is not None and answer.thought not in places:
            found.append(notes.DROPPED_THOUGHTS)
        if answer.calls and answer.start is not None and answer.start not in places:
            found.append(notes.DROPPED_REMARKS)
        if answer.turn.supervised:
            spans += (
                _text_span(answer, text, places, writer) if answer.is_plain else _spans(answer, text, places, writer)
            )
    return merged(spans)


def _with_pins(turn: Turn, next_number: Callable[[], int], inside_blanks: bool, writer: AnswerWriter) -> _Pinned:
    pinned = _Pinned(turn)

    def pin(text: str, at: int) -> tuple[str, int]:
        number = next_number()
        return f"{text[:at]}\ufdd5{number}\ufdd6{text[at:]}", number

    thought, text, head = turn.thought, turn.text(), ""
    if thought.strip():
        thought, pinned.thought = pin(thought, len(thought) - len(thought.lstrip()))
    elif inline := writer.inline(text):
        head, text = inline.spelled, text.removeprefix(inline.spelled)
        if inline.thought:
            head, pinned.thought = pin(head, head.rindex(inline.thought, 0, head.rindex(CLOSING_TAG)))
    if text.strip() or not (inside_blanks or turn.calls):
        first, last = (len(text) - len(text.lstrip()), len(text.rstrip())) if inside_blanks else (0, len(text))
        text, pinned.stop = pin(text, last)
        text, pinned.start = pin(text, first)
    calls = []
    for call in turn.calls:
        name, number = pin(call.name, 0)
        calls.append(replace(call, name=name))
        pinned.calls.append(number)
    pinned.turn = replace(turn, thought=thought, parts=(head + text,), calls=tuple(calls))
    return pinned


def _without_pins(text: str) -> tuple[str, dict[int, int]]:
    """With the first place of each pin. A call's name may stand again before its result."""
    pieces, places, length = _PIN.split(text), dict[int, int](), 0
    for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
        length += len(piece)
        places.setdefault(int(number), length)
    return "".join(pieces[::2]), places


def _text_span(answer: _Pinned, text: str, places: dict[int, int], writer: AnswerWriter) -> list[Span]:
    if answer.start not in places or answer.stop not in places:
        return []
    start, stop = places[answer.start], places[answer.stop]
    if text.startswith(writer.dialect.end, stop):
        return [(start, stop + len(writer.dialect.end))]
    mark = writer.marks.ends.search(text, stop, stop + len(writer.dialect.end) + LONGEST_MARK)
    return [(start, mark.end() if mark else stop)]


def _spans(answer: _Pinned, text: str, places: dict[int, int], writer: AnswerWriter) -> list[Span]:
    """Of an answer with a thought or calls."""
    keeps_thought = answer.thought in places
    if not keeps_thought and not answer.calls:
        return _text_span(answer, text, places, writer)
    alone, own_places = _without_pins(writer.continuation(writer.dialect.prompt, "", answer.turn))
    spans = _text_span(answer, text, places, writer) if not answer.calls else []
    for number in own_places.keys() & places.keys():
        here, there = places[number], own_places[number]
        before = shared_start(text[max(here - there, 0) : here][::-1], alone[:there][::-1])
        after = shared_start(text[here : here + len(alone) - there], alone[there:])
        spans.append(_whole_marks(text, here - before, here + after, before == there, writer))
    return spans


def _whole_marks(text: str, start: int, stop: int, from_beginning: bool, writer: AnswerWriter) -> Span:
    """Two texts can agree on half a special token, or on the line break of a header. Neither makes a span's edge."""
    for mark in writer.marks.any.finditer(text, max(start - LONGEST_MARK, 0), start + LONGEST_MARK):
        if mark.start() < start < mark.end():
            start = mark.end()
    while not from_beginning and start < stop and text[start].isspace():
        start += 1
    for mark in writer.marks.any.finditer(text, max(stop - LONGEST_MARK, 0), stop + LONGEST_MARK):
        if mark.start() < stop < mark.end():
            stop = mark.end()
    return start, stop


def merged(spans: list[Span]) -> list[Span]:
    """In order, with those that overlap as one."""
    result: list[Span] = []
    for start, stop in sorted(spans):
        if result and start < result[-1][1]:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        elif start < stop:
            result.append((start, stop))
    return result

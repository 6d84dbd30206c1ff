"""Where earlier answers stand in a rendered chat, whatever the template has made of them.

The chat is rendered a second time with a numbered pin in each answer's thought, text and calls. A pin that is gone
shows what the template has dropped. From the others, an answer reaches as far as the chat agrees with that answer
rendered alone.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count

from motley.data.conversation import Turn
from motley.data.index import notes
from motley.data.text.answers import AnswerWriter
from motley.data.text.dialect import CLOSING_TAG, common_prefix_length
from motley.data.text.marks import LONGEST_MARK, Marks

Span = tuple[int, int]
Positions = dict[int, int]  # in a text, by a pin's number
Render = Callable[[list[Turn]], str]
_PIN = re.compile("\ufdd5(\\d+)\ufdd6")


@dataclass
class _PinnedAnswer:
    """An answer with pins in it, and their numbers."""

    turn: Turn
    thought: int | None = None
    start: int | None = None  # of its text
    stop: int | None = None
    calls: list[int] = field(default_factory=list)


def find_answers(turns: list[Turn], text: str, render: Render, writer: AnswerWriter, noted: list[str]) -> list[Span]:
    """The characters of the supervised answers in `text`, which is `render(turns)`. Notes are added to `noted`."""
    answers, positions = _locate_pins(turns, text, render, writer)
    spans: list[Span] = []
    for answer in answers:
        if any(call not in positions for call in answer.calls):
            raise writer.refusal(f"leaves out some of a turn's {len(answer.calls)} tool calls")
        if answer.thought is not None and answer.thought not in positions:
            noted.append(notes.DROPPED_THOUGHTS)
        if answer.calls and answer.start is not None and answer.start not in positions:
            noted.append(notes.DROPPED_REMARKS)
        if not answer.turn.supervised:
            continue
        if not answer.calls:
            spans += _text_span(answer, text, positions, writer)
        if answer.calls or answer.thought in positions:
            spans += _agreeing_spans(answer, text, positions, writer)
    return _merged(spans)


def _locate_pins(
    turns: list[Turn], text: str, render: Render, writer: AnswerWriter
) -> tuple[list[_PinnedAnswer], Positions]:
    # A template that trims a text would not trim it behind a pin, so the second try puts the pins inside the space.
    for inside_space in (False, True):
        numbers = count()
        answers = []
        pinned_turns = []
        for turn in turns:
            if turn.role == "assistant":
                answers.append(_with_pins(turn, numbers, inside_space, writer))
            pinned_turns.append(answers[-1].turn if turn.role == "assistant" else turn)
        unpinned, positions = _without_pins(render(pinned_turns))
        if unpinned == text:
            return answers, positions
    raise writer.refusal("rewrites an earlier answer so that its place cannot be told")


def _with_pins(turn: Turn, numbers: Iterator[int], inside_space: bool, writer: AnswerWriter) -> _PinnedAnswer:
    def pin(text: str, position: int) -> tuple[str, int]:
        number = next(numbers)
        return f"{text[:position]}\ufdd5{number}\ufdd6{text[position:]}", number

    answer = _PinnedAnswer(turn)
    thought = turn.thought
    text = turn.text()
    tagged_thought = ""
    if thought.strip():
        thought, answer.thought = pin(thought, len(thought) - len(thought.lstrip()))
    elif inline := writer.inline_thought(text):
        tagged_thought = inline.spelled
        text = text.removeprefix(inline.spelled)
        if inline.thought:
            position = tagged_thought.rindex(inline.thought, 0, tagged_thought.rindex(CLOSING_TAG))
            tagged_thought, answer.thought = pin(tagged_thought, position)
    if text.strip() or not (inside_space or turn.calls):
        start = len(text) - len(text.lstrip()) if inside_space else 0
        stop = len(text.rstrip()) if inside_space else len(text)
        text, answer.stop = pin(text, stop)
        text, answer.start = pin(text, start)
    calls = []
    for call in turn.calls:
        name, number = pin(call.name, 0)
        calls.append(replace(call, name=name))
        answer.calls.append(number)
    answer.turn = replace(turn, thought=thought, parts=(tagged_thought + text,), calls=tuple(calls))
    return answer


def _without_pins(text: str) -> tuple[str, Positions]:
    """The bare text, and where each pin first stood in it. A call's name may stand again before its result."""
    pieces = _PIN.split(text)
    texts = pieces[::2]
    positions: Positions = {}
    length = 0
    for piece, number in zip(texts, pieces[1::2], strict=False):
        length += len(piece)
        positions.setdefault(int(number), length)
    return "".join(texts), positions


def _text_span(answer: _PinnedAnswer, text: str, positions: Positions, writer: AnswerWriter) -> list[Span]:
    """An answer's text, with the space that the model writes before it and the end mark after it."""
    if answer.start not in positions or answer.stop not in positions:
        return []
    dialect = writer.dialect
    start = positions[answer.start]
    stop = positions[answer.stop]
    if dialect.leading_space and text.endswith(dialect.opening.lstrip(), 0, start):
        start -= len(dialect.leading_space)
    if text.startswith(dialect.end, stop):
        return [(start, stop + len(dialect.end))]
    mark = writer.marks.ends.search(text, stop, stop + len(dialect.end) + LONGEST_MARK)
    return [(start, mark.end() if mark else stop)]


def _agreeing_spans(answer: _PinnedAnswer, text: str, positions: Positions, writer: AnswerWriter) -> list[Span]:
    """Around each pin of an answer with a thought or calls, as much as agrees with that answer rendered alone."""
    alone, positions_alone = _without_pins(writer.continuation(writer.dialect.prompt, "", answer.turn))
    spans = []
    for number in positions_alone.keys() & positions.keys():
        in_chat = positions[number]
        in_alone = positions_alone[number]
        before = common_prefix_length(text[max(in_chat - in_alone, 0) : in_chat][::-1], alone[:in_alone][::-1])
        after = common_prefix_length(text[in_chat : in_chat + len(alone) - in_alone], alone[in_alone:])
        reaches_beginning = before == in_alone
        spans.append(_with_clean_edges((in_chat - before, in_chat + after), text, reaches_beginning, writer.marks))
    return spans


def _with_clean_edges(span: Span, text: str, reaches_beginning: bool, marks: Marks) -> Span:
    """Two texts can agree on half a special token, or on the line break of a header. Neither makes a span's edge."""
    start, stop = span
    start = _behind_mark(start, text, marks)
    while not reaches_beginning and start < stop and text[start].isspace():
        start += 1
    return start, _behind_mark(stop, text, marks)


def _behind_mark(position: int, text: str, marks: Marks) -> int:
    """The end of the special token that a position falls into, or else that position."""
    for mark in marks.any.finditer(text, max(position - LONGEST_MARK, 0), position + LONGEST_MARK):
        if mark.start() < position < mark.end():
            return mark.end()
    return position


def _merged(spans: list[Span]) -> list[Span]:
    """The spans in order, with those that overlap as one."""
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        elif start < stop:
            merged.append((start, stop))
    return merged

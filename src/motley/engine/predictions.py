"""The JSON Lines that `generate`, `eval` and `score` write: a line for each row of the data, in its order."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from motley.data.conversation import NOUNS, PLACEHOLDERS
from motley.data.index.reader import Index
from motley.data.media.locations import is_path
from motley.data.sample import Sample, span_of
from motley.data.text.chat import Chat
from motley.engine.answering import Answer

Line = dict[str, Any]
# JSON leaves these as they are, but a terminal acts on some, readers end a line at others, and UTF-8 lacks the rest.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class DataRow(NamedTuple):
    place: str
    samples: list[int]  # their numbers in the index
    fault: str = ""  # why indexing has made none of it


def rows_in_order(index: Index, count: int) -> Iterator[DataRow]:
    """The rows up to the last of the first `count` samples. A held-out share has only those that are usable."""
    row_of_sample = index.rows()
    start = 0
    for file, length in zip(index.files, index.lengths, strict=True):
        skipped = [] if index.split else file.findings.skipped
        rows = {row: DataRow(f"{file.source}, {place}", [], fault) for row, place, _, fault in skipped}
        for row, samples in groupby(range(start, min(start + length, count)), key=row_of_sample.__getitem__):
            numbers = list(samples)
            rows[int(row)] = DataRow(index.place(numbers[0]), numbers)
        for row in sorted(rows):
            yield rows[row]
            if count < len(index) and count - 1 in rows[row].samples:
                return
        start += length


def skipped_line(place: str, reason: str) -> Line:
    return {"prediction": None, "skipped": reason, "place": place}


class Wording:
    """Prompts and answers as people read them."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self._preamble = chat.renderer.preamble().rstrip()
        self._cue = chat.renderer.cue().lstrip()
        self._leading_marks = re.compile(rf"\A(?:{chat.marks.any.pattern})+")
        self._trailing_marks = re.compile(rf"(?:{chat.marks.any.pattern})+\Z")

    def line(self, place: str, prompt: Sample, answer: Answer, **further: Any) -> Line:
        return {
            "prediction": self.chat.answer(answer.ids),
            **further,
            "cut": answer.is_cut,
            "prompt": self.prompt(prompt),
            "media": [_name_of(items[0].location, items[0].kind) for items in prompt.media()],
            "place": place,
        }

    def prompt(self, sample: Sample) -> str:
        """With a placeholder for each medium and its markers, and without the template's frame around a question."""
        media = sample.media()
        edges = [0, *(edge for items in media for edge in span_of(items)), len(sample.ids)]
        stretches = zip(edges[::2], edges[1::2], strict=True)
        texts = [self.chat.decode(sample.ids[start:stop], continued=start > 0) for start, stop in stretches]
        texts[0] = texts[0].removeprefix(self._preamble)
        texts[-1] = texts[-1].removesuffix(self._cue)
        for number, items in enumerate(media):
            texts[number] = self._trailing_marks.sub("", texts[number]) + PLACEHOLDERS[items[0].kind]
            texts[number + 1] = self._leading_marks.sub("", texts[number + 1])
        return "".join(texts).strip()


def _name_of(location: str, kind: str) -> str:
    return location if is_path(location) else f"(embedded {NOUNS[kind]})"


def as_json(line: Line) -> str:
    return _UNSAFE.sub(lambda letter: f"\\u{ord(letter[0]):04x}", json.dumps(line, ensure_ascii=False))

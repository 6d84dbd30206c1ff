"""The JSON Lines that `generate`, `eval` and `score` write: a line for each row of the data, in its order."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import Any, NamedTuple, TextIO

from motley import durable
from motley.data.conversation import NOUNS, PLACEHOLDERS
from motley.data.index.reader import Index
from motley.data.media.locations import is_path
from motley.data.sample import Sample, span_of
from motley.data.text.chat import Chat
from motley.engine.answering import Answer
from motley.errors import MotleyError
from motley.output_files import check_replaceable
from motley.paths import local_path

Line = dict[str, Any]
SIGNATURE = '{"prediction": '  # each line begins so, by which an earlier file is known and may be replaced
PARTIAL = ".partial"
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


class PredictionFile:
    """Lines go to `FILE.partial` as they come, which becomes `FILE` once it is whole. So a failure loses little."""

    def __init__(self, output: str | os.PathLike[str], data: Index, signature: str = SIGNATURE) -> None:
        """Refuses a file that is not to be written, before any work is done."""
        self.file = local_path("--output", output)
        if self.file.exists() and not self.file.is_file():
            raise MotleyError(f"--output: {self.file} is no plain file; name one, such as predictions.jsonl")
        self.partial = self.file.with_name(self.file.name + PARTIAL)
        for file in (self.file, self.partial):
            if file.exists() and any(file.samefile(indexed.source) for indexed in data.files):
                raise MotleyError(f"--output: {file} is the data itself, and would be overwritten; name another file")
            check_replaceable("--output", file, signature)
        with self._named_errors():
            self.file.parent.mkdir(parents=True, exist_ok=True)
            if not self.partial.exists():  # to see that it can be written
                self.partial.touch()
                self.partial.unlink()

    def write(self, lines: Iterable[Line]) -> list[Line]:
        """Returns the lines."""
        return list(self.passed_through(lines))

    def passed_through(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Yields each line once it is written."""
        with ExitStack() as held:
            stream = None
            for line in lines:
                with self._named_errors():
                    # It is opened for the first line, so that a failure before that spares an earlier partial file.
                    stream = stream or held.enter_context(self._opened())
                    stream.write(as_json(line) + "\n")
                yield line
        with self._named_errors():
            durable.sync(self.partial)
            self.partial.replace(self.file)

    @contextmanager
    def _opened(self) -> Iterator[TextIO]:
        """Line-buffered, so that a killed job leaves all its lines."""
        stream = self.partial.open("w", buffering=1, encoding="utf-8")
        try:
            yield stream
        finally:
            with self._named_errors():  # on a full disk, closing fails as the last write did
                stream.close()

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MotleyError(f"--output: cannot write {self.file}: {error.strerror}") from None

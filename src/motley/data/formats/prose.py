"""A `.txt` or `.md` file as one plain text, however long."""

import re
from collections.abc import Iterator
from typing import TextIO

from motley.data.formats.file import BLANK, DataFile, Row, undecoded
from motley.data.formats.table import TITLE_LINES
from motley.data.rows.reader import Passage
from motley.data.sources.files import is_prose_name
from motley.recipe.columns import column_name

PASSAGE = 2**20  # characters that are tokenized at once
LOOKED_AT = 2**16  # characters, to recognise a file
_JSON = re.compile(rf'[{BLANK}]*(\{{\s*"|\[\s*[{{\[]\s*["{{])')


def recognises(file: DataFile) -> bool:
    """A file is prose by its name, unless it holds JSON or a table."""
    if not is_prose_name(file.path):
        return False
    beginning = file.text().read(LOOKED_AT)
    return not _is_table(beginning, file) and not _JSON.match(beginning) and "\0" not in beginning


def _is_table(beginning: str, file: DataFile) -> bool:
    """Whether an early line names two known columns. Prose has commas, so those split only the first line."""
    lines = [line for line in beginning.splitlines() if line.strip(BLANK)][:TITLE_LINES]
    headers = [re.split("[,;|]", line) for line in lines[:1]] + [line.split("\t") for line in lines]
    for cells in headers:
        known = [cell for cell in cells if column_name(cell.strip('" ')) in file.columns]
        if len(known) > 1:
            return True
    return False


def rows(file: DataFile) -> Iterator[Row]:
    text = file.text()
    line = 1
    last_character = ""
    passage = _next_passage(text)
    while passage.strip(BLANK) or (passage and last_character):
        following = _next_passage(text)
        if bad := undecoded(passage):
            faulty = (number for number, words in enumerate(passage.split("\n"), line) if undecoded(words))
            raise file.error(str(bad), f"line {next(faulty)}")
        yield Row(f"line {line}", Passage(passage, last_character, is_last=not following), len(passage))
        line += passage.count("\n")
        last_character = passage[-1]
        passage = following


def _next_passage(text: TextIO) -> str:
    """A passage reaches to the end of a line, if that comes soon enough."""
    return text.read(PASSAGE) + text.readline(PASSAGE)

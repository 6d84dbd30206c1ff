"""A `.txt` or `.md` file as one plain text, however long."""

import re
from collections.abc import Iterator

from motley.data.formats.file import BLANK, DataFile, Row, undecoded
from motley.data.rows.reader import Passage
from motley.data.sources.files import is_prose_name
from motley.recipe.columns import column_name

PASSAGE = 2**20  # characters that are tokenized at once
LOOKED_AT = 2**16
TITLE_LINES = 20  # that may stand above a tab-separated header
_JSON = re.compile(rf'[{BLANK}]*(\{{\s*"|\[\s*[{{\[]\s*["{{])')


def recognises(file: DataFile) -> bool:
    """By its name, unless it holds JSON or a table."""
    if not is_prose_name(file.path):
        return False
    beginning = file.text().read(LOOKED_AT)
    lines = [line for line in beginning.splitlines() if line.strip(BLANK)][:TITLE_LINES]
    # Prose has commas, so those make a header only of the first line.
    headers = [*(re.split("[,;|]", line) for line in lines[:1]), *(line.split("\t") for line in lines)]
    is_table = any(sum(column_name(cell.strip('" ')) in file.columns for cell in cells) > 1 for cells in headers)
    return not is_table and not _JSON.match(beginning) and "\0" not in beginning


def rows(file: DataFile) -> Iterator[Row]:
    text, line, before = file.text(), 1, ""
    passage = text.read(PASSAGE) + text.readline(PASSAGE)
    while passage.strip(BLANK) or (passage and before):
        following = text.read(PASSAGE) + text.readline(PASSAGE)
        if bad := undecoded(passage):
            lines = enumerate(passage.split("\n"), line)
            raise file.error(str(bad), f"line {next(number for number, own in lines if undecoded(own))}")
        yield Row(f"line {line}", Passage(passage, before, is_last=not following), len(passage))
        line, before, passage = line + passage.count("\n"), passage[-1], following

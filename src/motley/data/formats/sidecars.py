"""A folder of media, each with its text in a file of the same name beside it."""

from collections import defaultdict
from collections.abc import Iterator

from motley.data.formats.file import DataFile, Row
from motley.data.formats.members import MEDIA_KINDS, Contents, Groups, is_read, rows_of, split_name
from motley.data.index import notes
from motley.data.problems import BadSample
from motley.data.sources.files import files_within


def rows(file: DataFile) -> Iterator[Row]:
    groups: Groups = defaultdict(dict)
    for path in files_within(file.path):
        key, suffix = split_name(path.relative_to(file.path).as_posix())
        groups[key][suffix] = Contents(str(path), path.stat().st_size) if is_read(suffix, file) else None
    for row in rows_of(groups, file):
        if isinstance(row.value, dict) and row.value.keys() <= MEDIA_KINDS:
            yield row._replace(value=BadSample("no caption", "there is no .txt or .json file of its name"))
        elif isinstance(row.value, dict) and MEDIA_KINDS.isdisjoint(row.value):
            yield row._replace(value=BadSample(notes.NO_MEDIUM, "there is no image, video or clip of its name"))
        else:
            yield row

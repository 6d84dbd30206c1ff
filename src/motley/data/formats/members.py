"""Files that make one sample between them, by their names: `cat.jpg`, `cat.txt` and `cat.json`."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from motley.data import limits
from motley.data.formats.file import BLANK, DataFile, Row, encoding_of, undecoded
from motley.data.formats.json_rows import parsed
from motley.data.media.locations import MEDIA_ENDINGS, opened
from motley.data.problems import BadSample
from motley.data.sources.files import CAPTION_ENDINGS
from motley.recipe.columns import COLUMNS, column_name

UNOPENED = "(a file)"  # the value of a member that is of no known kind
Member = tuple[str, int] | BadSample | None  # its location and its size; None if it is not opened


def split_name(name: str) -> tuple[str, str]:
    """A name up to its first dot, and the rest. A hidden file, such as macOS adds, has no rest."""
    folder, base = posixpath.split(posixpath.normpath(name))
    stem, _, kind = base.partition(".")
    return posixpath.join(folder, stem), kind.lower() if stem else ""


def is_read(kind: str, file: DataFile) -> bool:
    return _ending(kind) in (*MEDIA_ENDINGS, *CAPTION_ENDINGS) or kind in file.columns


def rows_of(groups: dict[str, dict[str, Member]], file: DataFile) -> Iterator[Row]:
    """`groups` holds the members by `split_name`."""
    done = 0
    file.share = lambda: done / max(len(groups), 1)
    for key, group in groups.items():
        done += 1
        for name, members in _samples(key, group) if any(group.values()) else ():
            try:
                yield Row(f"sample {name}", *_fields(members, file.encoding))
            except BadSample as bad:
                yield Row(f"sample {name}", bad, 0)


def _samples(key: str, group: dict[str, Member]) -> Iterable[tuple[str, dict[str, Member]]]:
    """One, unless names with further dots each have a text of their own, as `cat.01.png` and `cat.01.txt`."""
    by_stem: dict[str, dict[str, Member]] = defaultdict(dict)
    for kind, member in group.items():
        stem, _, ending = kind.rpartition(".")
        by_stem[f"{key}.{stem}".rstrip(".")][ending] = member
    whole = {stem for stem, own in by_stem.items() if own.keys() & MEDIA_ENDINGS and own.keys() & CAPTION_ENDINGS}
    shares_a_text = key not in whole and by_stem.get(key, {}).keys() & CAPTION_ENDINGS
    return by_stem.items() if whole - {key} and not shares_a_text else [(key, group)]


def _ending(kind: str) -> str:
    return kind.rpartition(".")[2]


def _fields(members: dict[str, Member], encoding: str | None) -> tuple[dict[str, Any], int]:
    """The members take the place of what the JSON says of them."""
    fields, own, size = dict[str, Any](), dict[str, Any](), 0
    for kind in sorted(members, key=lambda kind: re.sub(r"\d+", lambda digits: digits[0].zfill(9), kind)):
        if isinstance(member := members[kind], BadSample):
            raise member
        if member is None:
            own[kind] = UNOPENED
            continue
        if medium := MEDIA_ENDINGS.get(_ending(kind)):
            own.setdefault(medium, []).append(member[0])
            continue
        size += member[1]
        if _ending(kind) != "json":
            name = "text" if kind in CAPTION_ENDINGS and "text" not in own else kind.partition(".")[0]
            own[name] = _text(*member, encoding).replace("\r\n", "\n").strip(BLANK)
            continue
        text = _text(*member, encoding)
        if isinstance(value := parsed(text) if text.strip(BLANK) else {}, BadSample):
            raise value
        fields |= value if isinstance(value, dict) else {"messages" if kind == "json" else kind[:-5]: value}
    replaced = {name for meaning in own if meaning in MEDIA_ENDINGS.values() for name in COLUMNS[meaning]}
    return {name: value for name, value in fields.items() if column_name(name) not in replaced} | own, size


def _text(location: str, size: int, encoding: str | None) -> str:
    if size > limits.ROW_BYTES:
        raise BadSample("row too large", limits.LONG_ROW)
    with opened(location) as stream:
        content = stream.read()
    text = content.decode(encoding_of(content, encoding), errors="surrogateescape")
    if bad := undecoded(text):
        raise bad
    return text

"""Files that make one sample between them, by their names: `cat.jpg`, `cat.txt` and `cat.json`."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from motley.data import limits
from motley.data.formats.file import BLANK, DataFile, Row, encoding_of, undecoded
from motley.data.formats.json_rows import parsed
from motley.data.media.locations import MEDIA_ENDINGS, opened
from motley.data.problems import BadSample
from motley.data.sources.files import CAPTION_ENDINGS
from motley.recipe.columns import COLUMNS, column_name

UNOPENED = "(a file)"  # the value of a member that is of no known kind
MEDIA_KINDS = frozenset(MEDIA_ENDINGS.values())


class Contents(NamedTuple):
    location: str
    size: int


Member = Contents | BadSample | None  # None if it is not opened
Group = dict[str, Member]  # the members that share a key, by their suffixes
Groups = dict[str, Group]  # by key


def split_name(name: str) -> tuple[str, str]:
    """A file's key, which ends at its name's first dot, and its suffix. Hidden files, as macOS adds, have no suffix."""
    folder, base = posixpath.split(posixpath.normpath(name))
    stem, _, suffix = base.partition(".")
    return posixpath.join(folder, stem), suffix.lower() if stem else ""


def is_read(suffix: str, file: DataFile) -> bool:
    return _ending(suffix) in (*MEDIA_ENDINGS, *CAPTION_ENDINGS) or suffix in file.columns


def rows_of(groups: Groups, file: DataFile) -> Iterator[Row]:
    done = 0
    file.share = lambda: done / max(len(groups), 1)
    for key, group in groups.items():
        done += 1
        if not any(group.values()):
            continue
        for name, members in _samples(key, group).items():
            try:
                yield Row(f"sample {name}", *_fields(members, file.encoding))
            except BadSample as bad:
                yield Row(f"sample {name}", bad, 0)


def _samples(key: str, group: Group) -> Groups:
    """A group is one sample, unless names with further dots have texts of their own, as `a.01.png` and `a.01.txt`."""
    by_stem: Groups = defaultdict(dict)
    for suffix, member in group.items():
        middle, _, ending = suffix.rpartition(".")
        by_stem[f"{key}.{middle}".rstrip(".")][ending] = member
    complete = {stem for stem, members in by_stem.items() if _has_medium(members) and _has_text(members)}
    shares_a_text = key not in complete and _has_text(by_stem.get(key, {}))
    return by_stem if complete - {key} and not shares_a_text else {key: group}


def _has_medium(members: Group) -> bool:
    return not members.keys().isdisjoint(MEDIA_ENDINGS)


def _has_text(members: Group) -> bool:
    return not members.keys().isdisjoint(CAPTION_ENDINGS)


def _ending(suffix: str) -> str:
    return suffix.rpartition(".")[2]


def _natural_order(suffix: str) -> str:
    """A key by which `2.jpg` comes before `10.jpg`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), suffix)


def _fields(members: Group, encoding: str | None) -> tuple[dict[str, Any], int]:
    """A sample's columns, and the bytes of its texts. Members take the place of what its JSON says of them."""
    from_json: dict[str, Any] = {}
    from_files: dict[str, Any] = {}
    size = 0
    for suffix in sorted(members, key=_natural_order):
        member = members[suffix]
        if isinstance(member, BadSample):
            raise member
        if member is None:
            from_files[suffix] = UNOPENED
        elif kind := MEDIA_ENDINGS.get(_ending(suffix)):
            from_files.setdefault(kind, []).append(member.location)
        elif _ending(suffix) == "json":
            from_json |= _json_fields(suffix, _text(member, encoding))
            size += member.size
        else:
            is_caption = suffix in CAPTION_ENDINGS and "text" not in from_files
            column = "text" if is_caption else suffix.partition(".")[0]
            from_files[column] = _text(member, encoding).replace("\r\n", "\n").strip(BLANK)
            size += member.size
    replaced = {name for kind in MEDIA_KINDS & from_files.keys() for name in COLUMNS[kind]}
    kept = {name: value for name, value in from_json.items() if column_name(name) not in replaced}
    return kept | from_files, size


def _json_fields(suffix: str, text: str) -> dict[str, Any]:
    """An object's keys are columns. Any other value is the messages, or the column that `a.answers.json` names."""
    value = parsed(text) if text.strip(BLANK) else {}
    if isinstance(value, BadSample):
        raise value
    if isinstance(value, dict):
        return value
    return {"messages" if suffix == "json" else suffix.removesuffix(".json"): value}


def _text(member: Contents, encoding: str | None) -> str:
    if member.size > limits.ROW_BYTES:
        raise BadSample("row too large", limits.LONG_ROW)
    with opened(member.location) as stream:
        content = stream.read()
    text = content.decode(encoding_of(content, encoding), errors="surrogateescape")
    if bad := undecoded(text):
        raise bad
    return text

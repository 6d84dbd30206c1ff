"""WebDataset: the members of a tar that share a name up to its first dot are one sample. Nothing is extracted."""

import posixpath
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from motley.data import limits
from motley.data.formats.file import BLANK, DataFile, Row, not_utf8
from motley.data.formats.json_rows import parsed
from motley.data.locations import MEDIA_ENDINGS, Slice, opened
from motley.data.problems import BadSample
from motley.errors import first_line
from motley.recipe.columns import COLUMNS, column_name

TEXTS = ("txt", "text", "caption")
Members = dict[str, tuple[Slice, int] | BadSample]  # by what follows the key: where it is, and its size


def recognises(file: DataFile) -> bool:
    return file.head[257:262] == b"ustar"


def rows(file: DataFile) -> Iterator[Row]:
    try:
        samples = _samples(file)
    except tarfile.TarError as error:
        raise file.error(f"is damaged or cut short: {first_line(error)}") from None
    done = 0
    file.share = lambda: done / max(len(samples), 1)
    for key, members in samples.items():
        done += 1
        try:
            yield Row(f"sample {key}", *_fields(members))
        except BadSample as bad:
            yield Row(f"sample {key}", bad, 0)


class _Strict(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_Strict":
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(error) from None


def _samples(file: DataFile) -> dict[str, Members]:
    """The whole archive is listed first, since `tar` does not keep a sample's members together."""
    samples: dict[str, Members] = defaultdict(dict)
    with tarfile.TarFile(fileobj=file.stream(), tarinfo=_Strict, errors="replace") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            key, kind = _split(member.name)
            ending = kind.rpartition(".")[2]
            if not member.isdir() and (ending in (*MEDIA_ENDINGS, *TEXTS, "json") or kind in file.columns):
                try:
                    samples[key][kind] = _member(member, archive, file, samples, repeated=kind in samples[key])
                except BadSample as bad:
                    samples[key][kind] = bad
    return samples


def _split(name: str) -> tuple[str, str]:
    """A hidden file, such as macOS adds, has no kind."""
    folder, base = posixpath.split(posixpath.normpath(name))
    stem, _, kind = base.partition(".")
    return posixpath.join(folder, stem), kind.lower() if stem else ""


def _member(
    member: tarfile.TarInfo, archive: tarfile.TarFile, file: DataFile, earlier: dict[str, Members], repeated: bool
) -> tuple[Slice, int] | BadSample:
    if repeated:
        raise BadSample("repeated member", f"{member.name} is in the archive twice")
    key, kind = _split(member.linkname)
    if member.islnk() and kind in earlier.get(key, ()):
        return earlier[key][kind]
    if not member.isfile() or member.issparse():
        raise BadSample("not a file", f"{member.name} is a link or a special file; make the tar with --dereference")
    limits.check_media_bytes(member.size, member.name)
    if file.compressed:
        return file.keep(archive.extractfile(member).read()), member.size  # type: ignore[union-attr]
    return Slice.of(file.path, member.offset_data, member.size), member.size


def _fields(members: Members) -> tuple[dict[str, Any], int]:
    """The members take the place of what the JSON says of them."""
    fields, own, size = dict[str, Any](), dict[str, Any](), 0
    for kind in sorted(members, key=lambda kind: re.sub(r"\d+", lambda digits: digits[0].zfill(9), kind)):
        if isinstance(member := members[kind], BadSample):
            raise member
        if medium := MEDIA_ENDINGS.get(ending := kind.rpartition(".")[2]):
            own.setdefault(medium, []).append(member[0])
            continue
        text, size = _text(*member), size + member[1]
        if ending != "json":
            name = "text" if kind in TEXTS else kind.partition(".")[0]
            own[name] = text.replace("\r\n", "\n").strip(BLANK)
        elif isinstance(value := parsed(text) if text.strip(BLANK) else {}, BadSample):
            raise value
        else:
            fields |= value if isinstance(value, dict) else {"messages" if kind == "json" else kind[:-5]: value}
    replaced = {name for meaning in own if meaning in MEDIA_ENDINGS.values() for name in COLUMNS[meaning]}
    return {name: value for name, value in fields.items() if column_name(name) not in replaced} | own, size


def _text(location: Slice, size: int) -> str:
    if size > limits.ROW_BYTES:
        raise BadSample("row too large", limits.LONG_ROW)
    with opened(location) as stream:
        text = stream.read().decode("utf-8-sig", errors="surrogateescape")
    if bad := not_utf8(text):
        raise bad
    return text

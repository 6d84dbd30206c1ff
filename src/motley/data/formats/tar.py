"""WebDataset: the members of a tar that share a name are one sample. Nothing is extracted."""

import tarfile
from collections import defaultdict
from collections.abc import Iterator

from motley.data import limits
from motley.data.formats.file import DataFile, Row
from motley.data.formats.members import Contents, Groups, Member, is_read, rows_of, split_name
from motley.data.media.locations import Slice
from motley.data.problems import BadSample, caught
from motley.errors import first_line


def recognises(file: DataFile) -> bool:
    return file.head[257:262] == b"ustar"


def rows(file: DataFile) -> Iterator[Row]:
    try:
        groups = _groups(file)
    except tarfile.TarError as error:
        raise file.error(f"is damaged or cut short: {first_line(error)}") from None
    return rows_of(groups, file)


class _Strict(tarfile.TarInfo):
    """A member whose damaged or missing header is an error. `tarfile` would take it for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_Strict":
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(error) from None


def _groups(file: DataFile) -> Groups:
    """The whole archive is listed first, since `tar` does not keep a sample's members together."""
    groups: Groups = defaultdict(dict)
    with tarfile.TarFile(fileobj=file.stream(), tarinfo=_Strict, errors="replace") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            key, suffix = split_name(member.name)
            if suffix and not member.isdir():
                groups[key][suffix] = caught(_member, member, archive, file, groups) if is_read(suffix, file) else None
    return groups


def _member(member: tarfile.TarInfo, archive: tarfile.TarFile, file: DataFile, earlier: Groups) -> Member:
    key, suffix = split_name(member.name)
    if suffix in earlier.get(key, ()):
        raise BadSample("repeated member", f"{member.name} is in the archive twice")
    linked_key, linked_suffix = split_name(member.linkname)
    if member.islnk() and linked_suffix in earlier.get(linked_key, ()):
        return earlier[linked_key][linked_suffix]
    if not member.isfile() or member.issparse():
        raise BadSample("not a file", f"{member.name} is a link or a special file; make the tar with --dereference")
    limits.check_media_bytes(member.size, member.name)
    if file.compressed:
        return Contents(file.keep(archive.extractfile(member).read()), member.size)  # type: ignore[union-attr]
    return Contents(Slice.of(file.path, member.offset_data, member.size), member.size)

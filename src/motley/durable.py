"""Files that survive a crash or a power cut."""

import errno
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict


class Seal(TypedDict):
    """A file's size and checksum."""

    bytes: int
    sha256: str


def write_sealed(file: Path, chunks: Iterable[bytes | memoryview]) -> Seal:
    """Writes a file, and returns its size and checksum once it is on the disk. It releases the GIL meanwhile."""
    digest = hashlib.sha256()
    with file.open("wb") as stream:
        for chunk in chunks:
            digest.update(chunk)
            stream.write(chunk)
        stream.flush()
        os.fsync(stream.fileno())
        return Seal(bytes=stream.tell(), sha256=digest.hexdigest())


def replace(file: Path, content: str | bytes) -> None:
    """Writes a file atomically: whatever happens, it has its old content or the new."""
    draft = draft_of(file)
    try:
        write_sealed(draft, [content.encode() if isinstance(content, str) else content])
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    sync(file.parent)


def draft_of(path: Path) -> Path:
    """The hidden name under which a file or folder is written, before it is renamed to `path`."""
    return path.with_name(f".{path.name}.draft")


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def sha256_of(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()

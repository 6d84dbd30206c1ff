"""The folder of indexes: what the files of one are called, when it was last used, and whether a job reads it now."""

import fcntl
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from filelock import Timeout

from motley.locks import locked
from motley.recipe import Data

# An index's files are named by its hash, with these endings.
TABLE = ".arrow"
FINDINGS = ".json"  # their presence marks the table as whole
MEDIA = ".media"  # copies of embedded media
THINKS = ".thinks"  # stands in for the table of data that has a thought
ABOUT = ".source"  # holds the data file's path, and is touched at each use
DRAFT = ".draft"
LOCK = ".lock"  # held while indexes are built
HASH = re.compile(r"[0-9a-f]{32}")
_FILE = re.compile(rf"\.?({HASH.pattern})(\.(arrow|json)(\.draft)?|\.media|\.thinks|\.source)")


def cache_folder(settings: Data | None = None) -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "motley"
    return Path((settings and settings.cache) or os.environ.get("MOTLEY_CACHE") or shared).absolute()


def mark_used(file: Path) -> None:
    """A file's own time of access would not do: most disks are mounted without it."""
    with suppress(OSError):  # a cache may be read-only
        os.utime(file)


def mark_in_use(descriptor: int) -> None:
    """Takes a shared lock on a table. It lasts as long as the descriptor, or any memory map made from it."""
    with suppress(OSError):  # some file systems have no locks
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


@dataclass(frozen=True)
class StoredIndex:
    """The files of one index, whole or not."""

    table: Path
    files: tuple[Path, ...]

    def about(self) -> str:
        try:
            return self.table.with_suffix(ABOUT).read_text(encoding="utf-8", errors="replace")
        except OSError:  # version 0.1.0 wrote none
            return "an unknown data file"

    def is_in_use(self) -> bool:
        """Whether a process has the table mapped. NFS gives an exclusive lock only on a file that is open to write."""
        try:
            with self.table.open("r+b") as stream:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def remove(self) -> None:
        """The findings go first, so that what an interruption leaves is never taken for a whole index."""
        for file in sorted(self.files, key=lambda file: file.suffix != FINDINGS):
            file.unlink(missing_ok=True)


def stored_indexes(folder: Path) -> Iterator[StoredIndex]:
    files_by_hash = defaultdict(list)
    for file in sorted(folder.iterdir()):
        if (parts := _FILE.fullmatch(file.name)) and file.is_file():
            files_by_hash[parts[1]].append(file)
    for name, files in files_by_hash.items():
        if any(map(_is_of_an_index, files)):
            yield StoredIndex(folder / f"{name}{TABLE}", tuple(files))


def _is_of_an_index(file: Path) -> bool:
    """A user's own JSON or Arrow files may be named by hashes too, so for those the name is not enough."""
    if file.suffix != TABLE:
        return file.suffix in (ABOUT, MEDIA, THINKS, DRAFT)
    try:
        with pa.OSFile(str(file)) as stream:
            return {"place", "supervised", "ids", "digest"} <= set(pa.ipc.open_file(stream).schema.names)
    except (OSError, ValueError):
        return False


def is_being_built(folder: Path) -> bool:
    """Whether any process is indexing into this folder."""
    for lock in folder.glob(f"*{LOCK}"):
        if not HASH.fullmatch(lock.stem):
            continue
        try:
            with locked(lock, 0):
                pass
        except Timeout:
            return True
        except OSError:  # a read-only folder can still be listed
            continue
    return False

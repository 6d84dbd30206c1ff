"""Finding and removing folders of features. They lie wherever recipes say, so each is noted beside the indexes."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from motley.data.index.cache import HASH, mark_used

ABOUT = "about.txt"  # it is touched at each use
ABOUT_BEGINS = "Features of "
POINTER = ".features"  # the ending of a file among the indexes that holds the path of a folder of features


def note_use(folder: Path, index_folder: Path) -> None:
    """A job is about to use this encoder's folder, which may not exist yet."""
    mark_used(folder / ABOUT)
    path = os.fsencode(folder.parent)
    with suppress(OSError):  # a cache may be read-only
        index_folder.mkdir(parents=True, exist_ok=True)
        (index_folder / f"{sha256(path).hexdigest()[:32]}{POINTER}").write_bytes(path)


def noted_folders(index_folder: Path) -> list[Path]:
    """The values of `encoders.NAME.cache` that jobs with this folder of indexes have used."""
    folders = []
    for pointer in sorted(index_folder.glob(f"*{POINTER}")):
        with suppress(OSError):
            folders.append(Path(os.fsdecode(pointer.read_bytes())))
    return [folder for folder in folders if folder.is_absolute() and os.path.isdir(folder)]


@dataclass(frozen=True)
class StoredFeatures:
    """The folder of one encoder's features."""

    folder: Path

    def about(self) -> str:
        try:
            return (self.folder / ABOUT).read_text(encoding="utf-8", errors="replace").strip()
        except OSError:
            return ""

    def files(self) -> Iterator[Path]:
        return (Path(parent, name) for parent, _, names in os.walk(self.folder) for name in names)

    def remove(self) -> None:
        """`ABOUT` goes last, so that what an interruption leaves is still found. A running job only gets misses."""
        for entry in self.folder.iterdir():
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
        shutil.rmtree(self.folder)


def stored_features(folder: Path) -> Iterator[StoredFeatures]:
    for entry in sorted(folder.iterdir()):
        is_named_so = HASH.fullmatch(entry.name) and not entry.is_symlink()
        if is_named_so and StoredFeatures(entry).about().startswith(ABOUT_BEGINS):
            yield StoredFeatures(entry)

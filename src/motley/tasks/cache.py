"""List the indexes and features that are cached, and remove some of them."""

import gc
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

from pydantic import ByteSize, TypeAdapter, ValidationError

from motley import recipe as recipes
from motley.data.index.cache import StoredIndex, cache_folder, is_being_built, stored_indexes
from motley.engine.feature_cache.folders import StoredFeatures, noted_folders, stored_features
from motley.errors import MotleyError, either
from motley.paths import local_path
from motley.recipe import RecipeLike

Kind = Literal["index", "features"]
Stored = StoredIndex | StoredFeatures
UNITS = {"s": "seconds", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}


@dataclass(frozen=True)
class CacheEntry:
    """One data file's index, or one encoder's features."""

    kind: Kind
    path: Path
    about: str  # what it was made of
    bytes: int
    last_used: datetime
    in_use: bool = False  # a job is reading or building this index, so it is not removed
    removed: bool = False
    problem: str | None = None  # why it could not be removed


def cache(
    *places: RecipeLike,
    kind: Kind | None = None,
    older_than: str | timedelta | None = None,
    larger_than: str | int | None = None,
    keep: str | int | None = None,
    remove: bool = False,
) -> list[CacheEntry]:
    """Returns the entries that meet all conditions, the largest first. With `remove`, it removes them.

    A place is a folder of indexes or features, or a recipe that names some. Without any, it is the default folder of
    indexes and the features of the jobs that have used it. `older_than` is a time since the last use, such as `30d`.
    Sizes are bytes, or texts such as `20GB`. `keep` spares the most recently used entries that fit in that size.
    """
    if kind not in (None, "index", "features"):
        raise MotleyError(f"--kind: must be index or features, not {kind!r}")
    least_age = None if older_than is None else _read_age(older_than)
    least_bytes = None if larger_than is None else _read_size("--larger-than", larger_than)
    spared_bytes = None if keep is None else _read_size("--keep", keep)

    gc.collect()  # an earlier task of this process may still have an index mapped
    found = {entry: stored for folder in _folders(places) for entry, stored in _entries(folder, kind)}
    chosen = list(found) if spared_bytes is None else _beyond(spared_bytes, found)
    if least_age is not None:
        chosen = [entry for entry in chosen if datetime.now().astimezone() - entry.last_used >= least_age]
    if least_bytes is not None:
        chosen = [entry for entry in chosen if entry.bytes > least_bytes]
    chosen.sort(key=lambda entry: -entry.bytes)
    return [_removed(entry, found[entry]) for entry in chosen] if remove else chosen


def _read_age(given: str | timedelta) -> timedelta:
    if isinstance(given, timedelta):
        return given
    written = re.fullmatch(r"\s*(\d{1,6}(?:\.\d+)?)\s*([a-z]+)\s*", str(given).lower())
    if written:
        for short, unit in UNITS.items():
            if written[2] in (short, unit, unit.removesuffix("s")):
                return timedelta(**{unit: float(written[1])})
    raise MotleyError(f"--older-than: takes a number with {either(UNITS)}, as in 30d, not {given!r}")


def _read_size(flag: str, given: str | int) -> int:
    """A text needs its unit: to someone who means gigabytes, 20 bytes would be a costly reading."""
    lacks_unit = isinstance(given, str) and given.strip() != "0" and not given.strip()[-1:].isalpha()
    with suppress(ValidationError):
        size = TypeAdapter(ByteSize).validate_python(re.sub(r"(?i)(?<=[kmgt])\s*$", "B", str(given)))
        if not lacks_unit:
            return int(size)
    raise MotleyError(f"{flag}: takes a size with its unit, as in 500MB or 20GiB, not {given!r}")


def _folders(places: Iterable[RecipeLike]) -> list[Path]:
    folders = [folder for place in places for folder in _folders_of(place)]
    if not places:
        folders = [cache_folder(), *noted_folders(cache_folder())]
    return list(dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir()))


def _folders_of(place: RecipeLike) -> list[Path]:
    if isinstance(place, str | os.PathLike):
        path = local_path("PLACE", place)
        if path.is_dir():
            return [path]
        if not path.exists():
            raise MotleyError(f"{path}: there is no such folder or recipe")
    recipe = recipes.load(place)
    return [cache_folder(recipe.data), *(Path(encoder.cache) for encoder in recipe.encoders.values() if encoder.cache)]


def _entries(folder: Path, kind: Kind | None) -> Iterator[tuple[CacheEntry, Stored]]:
    try:
        if kind != "features":
            is_busy = is_being_built(folder)
            for index in stored_indexes(folder):
                size, last_used = _size_and_last_use(index.files)
                yield (
                    CacheEntry("index", index.table, index.about(), size, last_used, is_busy or index.is_in_use()),
                    index,
                )
        if kind != "index":
            for features in stored_features(folder):
                size, last_used = _size_and_last_use(features.files())
                yield CacheEntry("features", features.folder, features.about(), size, last_used), features
    except OSError as error:
        raise MotleyError(f"{folder}: cannot be read: {error.strerror}") from None


def _size_and_last_use(files: Iterable[Path]) -> tuple[int, datetime]:
    size = 0
    latest = 0.0
    for file in files:
        with suppress(FileNotFoundError):  # a job has just renamed it
            status = file.lstat()
            size += status.st_size
            latest = max(latest, status.st_mtime)
    return size, datetime.fromtimestamp(latest).astimezone()


def _beyond(spared_bytes: int, entries: Iterable[CacheEntry]) -> list[CacheEntry]:
    """The least recently used entries, without which the rest fit in so many bytes. Those in use count as newest."""
    total = 0
    beyond = []
    for entry in sorted(entries, key=lambda entry: (entry.in_use, entry.last_used), reverse=True):
        total += entry.bytes
        if total > spared_bytes:
            beyond.append(entry)
    return beyond


def _removed(entry: CacheEntry, stored: Stored) -> CacheEntry:
    if entry.in_use or (isinstance(stored, StoredIndex) and stored.is_in_use()):  # measuring may have taken minutes
        return replace(entry, in_use=True)
    try:
        stored.remove()
    except OSError as error:
        return replace(entry, problem=error.strerror or str(error))
    return replace(entry, removed=True)

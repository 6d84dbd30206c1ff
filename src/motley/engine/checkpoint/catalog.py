"""Which files hold which pieces of a tensor, in a form that stays small however many ranks wrote them.

A file has hundreds of tensors but few distinct boxes, and the ranks of a stage store the same names. So files with the
same contents share one list of names, and each adds only its own boxes.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from motley.errors import MotleyError, first_line
from motley.models.blueprint import Box, Shape

OFFSETS = "DCP_SHARDING_INFO"  # the key, in a file's metadata, of where each piece begins in its whole tensor

Corners = tuple[tuple[int, ...], tuple[int, ...]]  # a box's starts and stops
Contents = dict[str, int]  # each tensor of a file, and the number of its box among the file's distinct ones


class Summary(NamedTuple):
    """A file's header without the names."""

    path: Path
    contents_digest: bytes
    boxes: list[Corners]

    @staticmethod
    def of(path: Path) -> "Summary":
        contents, boxes = _read_header(path)
        return Summary(path, hashlib.sha256(repr(contents).encode()).digest(), boxes)


@dataclass(frozen=True)
class _AlikeFiles:
    contents: Contents
    paths: list[str]
    boxes: list[np.ndarray]  # by number: [files, starts and stops, axes]


class Catalog:
    def __init__(self, summaries: Iterable[Summary]) -> None:
        """It opens one file of each kind, for the names."""
        by_contents: dict[bytes, list[Summary]] = defaultdict(list)
        for summary in summaries:
            by_contents[summary.contents_digest].append(summary)
        self._holders: dict[str, list[_AlikeFiles]] = {}  # by tensor
        for alike in by_contents.values():
            contents, _ = _read_header(alike[0].path)
            boxes = [np.array(corners, dtype=np.int64) for corners in zip(*(file.boxes for file in alike), strict=True)]
            files = _AlikeFiles(contents, [str(file.path) for file in alike], boxes)
            for name in contents:
                self._holders.setdefault(name, []).append(files)

    def __contains__(self, name: str) -> bool:
        return name in self._holders

    def shapes(self) -> dict[str, Shape]:
        """The shape of each whole tensor, which ends on each axis where its furthest piece does."""
        shapes = {}
        for name, holders in self._holders.items():
            stops = np.concatenate([files.boxes[files.contents[name]][:, 1] for files in holders])
            shapes[name] = tuple(stops.max(axis=0).tolist())
        return shapes

    def pieces(self, name: str, within: Box | None = None) -> Iterator[tuple[Path, Box]]:
        """The file and box of each piece of a tensor, or of those that overlap a box."""
        for files in self._holders.get(name, ()):
            starts, stops = files.boxes[files.contents[name]].swapaxes(0, 1)  # [files, axes]
            chosen = np.ones(len(starts), dtype=bool)
            for axis, wanted in enumerate(within or ()):
                chosen &= np.maximum(starts[:, axis], wanted.start) < np.minimum(stops[:, axis], wanted.stop)
            for file in np.flatnonzero(chosen):
                yield Path(files.paths[file]), tuple(map(slice, starts[file].tolist(), stops[file].tolist()))


def _read_header(path: Path) -> tuple[Contents, list[Corners]]:
    contents = {}
    numbers: dict[Corners, int] = {}
    try:
        with safe_open(path, "pt") as file:
            for name, entry in json.loads(file.metadata()[OFFSETS]).items():
                starts = tuple(entry["saved_offsets"])
                shape = file.get_slice(name).get_shape()
                stops = tuple(start + size for start, size in zip(starts, shape, strict=True))
                contents[name] = numbers.setdefault((starts, stops), len(numbers))
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise MotleyError(f"{path}: is missing or damaged: {first_line(error)}") from None
    return contents, list(numbers)

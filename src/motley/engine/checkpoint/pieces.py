"""Sharded tensors on disk: stored in pieces by any number of ranks, and read back in any other pieces.

A piece is one rank's shard of a tensor, and its box is the slice of each axis that it covers. The files are those of
torch's distributed checkpoint in its safetensors form, and its reader opens them.
"""

import json
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from threading import Event
from typing import Protocol

import torch
from torch import Tensor

from motley.durable import Seal, write_sealed
from motley.engine.checkpoint.catalog import OFFSETS, Catalog, Summary
from motley.errors import MotleyError
from motley.models.blueprint import Box, Fill, Shape, extent, whole
from motley.models.source import StoredTensor

FILE_BYTES = 2**31
CHUNK_BYTES = 2**26  # of a tensor on a GPU, this much is in host memory at once
THREADS = 4  # that write or hash files
DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}

Piece = tuple[str, Box, Tensor]  # the whole tensor's name, the piece's place in it, and its values


def write_pieces(
    folder: Path,
    stem: str,
    pieces: Iterable[Piece],
    abandoned: Event | None = None,
    stream: torch.cuda.Stream | None = None,
) -> dict[str, Seal]:
    """Writes `STEM-000.safetensors` and so on. Returns each file's size and checksum, by its name.

    Setting `abandoned` ends the writing with `CancelledError`. Tensors on a GPU are copied on `stream`, or else on the
    default one.
    """

    def write(name: str, contents: list[Piece]) -> Seal:
        return write_sealed(folder / name, _file_chunks(contents, abandoned, stream))

    files = _split_into_files(pieces)
    names = [f"{stem}-{number:03}.safetensors" for number in range(len(files))]
    with ThreadPoolExecutor(THREADS) as pool:
        return dict(zip(names, pool.map(write, names, files), strict=True))


def _split_into_files(pieces: Iterable[Piece]) -> list[list[Piece]]:
    """Consecutive pieces share a file of up to `FILE_BYTES`. Empty ones are left out."""
    files: list[list[Piece]] = []
    last_file_bytes = 0
    for name, box, tensor in pieces:
        if not tensor.numel():
            continue
        if not files or last_file_bytes + tensor.nbytes > FILE_BYTES:
            files.append([])
            last_file_bytes = 0
        files[-1].append((name, box, tensor))
        last_file_bytes += tensor.nbytes
    return files


def _file_chunks(
    pieces: list[Piece], abandoned: Event | None, stream: torch.cuda.Stream | None
) -> Iterator[bytes | memoryview]:
    """A safetensors file, chunk by chunk. torch's writer would build it in memory, and stall all other threads."""
    pieces = sorted(pieces, key=lambda piece: -piece[2].element_size())  # widest dtype first keeps each one aligned
    yield _header(pieces)
    for _, _, tensor in pieces:
        for chunk in tensor.detach().reshape(-1).view(torch.uint8).split(CHUNK_BYTES):
            if abandoned and abandoned.is_set():
                raise CancelledError
            with torch.cuda.stream(stream) if stream else nullcontext():
                on_host = chunk.cpu()
            yield on_host.numpy().data


def _header(pieces: list[Piece]) -> bytes:
    """A safetensors header: its length in 8 bytes, then JSON that is padded to a multiple of 8."""
    offsets = {name: {"saved_offsets": [axis.start for axis in box]} for name, box, _ in pieces}
    header: dict[str, object] = {"__metadata__": {"format": "pt", OFFSETS: json.dumps(offsets)}}
    start = 0
    for name, _, tensor in pieces:
        stop = start + tensor.nbytes
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class TensorReader(Protocol):
    def fill(self, name: str) -> Fill | None:
        """A function that reads any box of this tensor, or None if there is no such tensor."""


class Pieces:
    """A reader of the tensors that some files hold in pieces. A read opens only the files that it needs."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @staticmethod
    def of(files: Iterable[Path]) -> "Pieces":
        """From each file's header."""
        return Pieces(Catalog(map(Summary.of, files)))

    def shapes(self) -> dict[str, Shape]:
        """Of the whole tensors."""
        return self._catalog.shapes()

    def each(self, name: str) -> Iterator[tuple[Box, Tensor]]:
        """A tensor's pieces as they were stored, each with its box."""
        for path, box in self._catalog.pieces(name):
            yield box, StoredTensor(path, name, extent(box)).read(whole(extent(box)))

    def fill(self, name: str) -> Fill | None:
        """A function that reads any box of this tensor, or None if the files hold no such tensor."""
        return partial(self.read, name) if name in self._catalog else None

    def read(self, name: str, box: Box, dtype: torch.dtype = torch.float32) -> Tensor:
        """One box of a tensor, put together from the stored pieces that overlap it."""
        values = torch.empty(extent(box), dtype=dtype)
        covered = 0
        for path, stored_box in self._catalog.pieces(name, within=box):
            overlap = intersection(box, stored_box)
            stored = StoredTensor(path, name, extent(stored_box))
            values[relative_to(overlap, box)] = stored.read(relative_to(overlap, stored_box))
            covered += math.prod(extent(overlap))
        if covered != values.numel():
            raise MotleyError(f"the stored pieces of {name} do not make up the model's weight of that name")
        return values


def intersection(first: Box, second: Box) -> Box:
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


def relative_to(inner: Box, outer: Box) -> Box:
    """`inner`, counted from the corner of `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))

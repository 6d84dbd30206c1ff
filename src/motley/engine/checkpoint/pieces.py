"""Tensors stored in pieces, by any number of ranks, and read back in any other pieces.

The files are those of torch's distributed checkpoint in its safetensors form, and its reader opens them.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from threading import Event

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from motley.durable import Seal, write_sealed
from motley.errors import MotleyError, first_line
from motley.models.blueprint import Box, Fill, Shape, extent, whole
from motley.models.source import StoredTensor

FILE_BYTES = 2**31
CHUNK_BYTES = 2**26  # of a tensor on a GPU, this much is in host memory at once
THREADS = 4
OFFSETS = "DCP_SHARDING_INFO"
DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
DTYPES |= {torch.int64: "I64", torch.int32: "I32", torch.uint8: "U8", torch.bool: "BOOL"}

Piece = tuple[str, Box, Tensor]


def write_pieces(
    folder: Path,
    stem: str,
    pieces: Iterable[Piece],
    abandoned: Event | None = None,
    stream: torch.cuda.Stream | None = None,
) -> dict[str, Seal]:
    """Returns the files by name. Tensors on a GPU are copied on `stream`, or else on the default one."""
    files, size = list[list[Piece]](), FILE_BYTES
    for piece in (piece for piece in pieces if piece[2].numel()):
        if (size := size + piece[2].nbytes) > FILE_BYTES:
            files.append([])
            size = piece[2].nbytes
        files[-1].append(piece)
    names = [f"{stem}-{number:03}.safetensors" for number in range(len(files))]
    with ThreadPoolExecutor(THREADS) as pool:
        seals = pool.map(lambda name, own: write_sealed(folder / name, _content(own, abandoned, stream)), names, files)
        return dict(zip(names, seals, strict=True))


def _content(
    pieces: list[Piece], abandoned: Event | None, stream: torch.cuda.Stream | None
) -> Iterator[bytes | memoryview]:
    """A safetensors file. torch's writer would build it in memory, and keep all other threads waiting meanwhile."""
    pieces = sorted(pieces, key=lambda piece: -piece[2].element_size())  # so that each tensor is aligned
    offsets = {name: {"saved_offsets": [axis.start for axis in box]} for name, box, _ in pieces}
    header, at = dict[str, object](__metadata__={"format": "pt", OFFSETS: json.dumps(offsets)}), 0
    for name, _, tensor in pieces:
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [at, at + tensor.nbytes]}
        at += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for _, _, tensor in pieces:
        for chunk in tensor.detach().reshape(-1).view(torch.uint8).split(CHUNK_BYTES):
            if abandoned and abandoned.is_set():
                raise CancelledError
            with torch.cuda.stream(stream) if stream else nullcontext():
                on_host = chunk.cpu()
            yield on_host.numpy().data


class Pieces:
    def __init__(self, files: Iterable[Path]) -> None:
        self._pieces: dict[str, list[tuple[Box, StoredTensor]]] = defaultdict(list)
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for name, entry in json.loads(file.metadata()[OFFSETS]).items():
                        shape = tuple(file.get_slice(name).get_shape())
                        box = tuple(slice(at, at + n) for at, n in zip(entry["saved_offsets"], shape, strict=True))
                        self._pieces[name].append((box, StoredTensor(path, name, shape)))
            except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
                raise MotleyError(f"{path}: is missing or damaged: {first_line(error)}") from None

    def shapes(self) -> dict[str, Shape]:
        """Of the whole tensors."""
        stops = {name: ([axis.stop for axis in box] for box, _ in own) for name, own in self._pieces.items()}
        return {name: tuple(map(max, zip(*own, strict=True))) for name, own in stops.items()}

    def each(self, name: str) -> Iterator[tuple[Box, Tensor]]:
        return ((box, tensor.read(whole(tensor.shape))) for box, tensor in self._pieces.get(name, ()))

    def fill(self, name: str) -> Fill | None:
        return (lambda box: self.read(name, box)) if name in self._pieces else None

    def read(self, name: str, box: Box) -> Tensor:
        out, covered = torch.empty(extent(box)), 0
        for held, tensor in self._pieces.get(name, ()):
            common = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, held, strict=True))
            if all(size > 0 for size in extent(common)):
                out[_within(common, box)] = tensor.read(_within(common, held))
                covered += math.prod(extent(common))
        if covered != out.numel():
            raise MotleyError(f"the stored pieces of {name} do not make up the model's weight of that name")
        return out


def _within(inner: Box, outer: Box) -> Box:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))

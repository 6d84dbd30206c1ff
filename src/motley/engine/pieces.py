"""Tensors stored in pieces, by any number of ranks, and read back in any other pieces."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from motley.errors import MotleyError, first_line
from motley.models.blueprint import Box, Fill, extent, whole
from motley.models.source import StoredTensor

FILE_BYTES = 2**31  # about as much is in host memory at once
OFFSETS = "DCP_SHARDING_INFO"  # torch's distributed checkpoint marks pieces in safetensors files the same way

Piece = tuple[str, Box, Tensor]


def in_files(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """The tensors on the host, a file's worth at a time."""
    batch, size = {}, 0
    for name, tensor in tensors:
        batch[name] = tensor.detach().cpu().contiguous()
        if (size := size + tensor.nbytes) >= FILE_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def write_pieces(folder: Path, stem: str, pieces: Iterable[Piece]) -> None:
    pieces = [piece for piece in pieces if piece[2].numel()]
    starts = {name: [axis.start for axis in box] for name, box, _ in pieces}
    for number, batch in enumerate(in_files((name, tensor) for name, _, tensor in pieces)):
        offsets = json.dumps({name: {"saved_offsets": starts[name]} for name in batch})
        save_file(batch, folder / f"{stem}-{number:03}.safetensors", {"format": "pt", OFFSETS: offsets})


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

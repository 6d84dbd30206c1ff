"""Writing a run's weights as safetensors, without ever holding all of them."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from motley.models.blueprint import Blueprint, Fill, Shape, Stored, whole
from motley.models.source import commonest_dtype

SHARD_BYTES = 2**31
INDEX = "model.safetensors.index.json"


class WeightName(NamedTuple):
    part: str
    name: str  # its stable name within the part


@dataclass(frozen=True)
class Bundle:
    """Tensors of an export that are made together, once their turn comes. Most bundles hold one."""

    shapes: Mapping[str, Shape]  # by key
    dtype: torch.dtype | None  # None keeps the dtype that they come in, as for integers
    weights: tuple[WeightName, ...]  # of the run, that they are made of
    make: Callable[[torch.dtype | None], Mapping[str, Tensor]]

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def nbytes(self) -> int:
        return self.elements * (self.dtype or torch.int64).itemsize


def single(
    key: str, shape: Shape, dtype: torch.dtype | None, weights: Iterable[WeightName], read: Callable[[], Tensor]
) -> Bundle:
    """A bundle of one tensor."""
    return Bundle({key: shape}, dtype, tuple(weights), lambda dtype: {key: cast(read(), dtype)})


def cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Always a copy, since safetensors refuses tensors that share memory. Integers stay as they are."""
    if dtype is None or not tensor.is_floating_point():
        dtype = tensor.dtype
    return tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)


def renamed(bundle: Bundle, new_key: Callable[[str], str]) -> Bundle:
    def make(dtype: torch.dtype | None) -> dict[str, Tensor]:
        return {new_key(key): tensor for key, tensor in bundle.make(dtype).items()}

    return Bundle({new_key(key): shape for key, shape in bundle.shapes.items()}, bundle.dtype, bundle.weights, make)


def main_dtype(bundles: Iterable[Bundle]) -> torch.dtype:
    """The dtype that most elements have."""
    return commonest_dtype((bundle.dtype, bundle.elements) for bundle in bundles)


def standalone_bundles(
    part: str,
    blueprint: Blueprint,
    shapes: Mapping[str, Shape],
    reader: Callable[[str], Fill],
    dtype: torch.dtype | None,
) -> Iterator[Bundle]:
    """The weights with these stable names, under the keys that their blueprint gives them when it is saved alone."""
    names_by_row: dict[Stored, dict[int, str]] = defaultdict(dict)  # of the weights in each stored tensor
    for name, shape in shapes.items():
        stored = blueprint.stored(name, shape)
        names_by_row[stored._replace(row=0)][stored.row] = name

    def stacked(names: list[str]) -> Tensor:
        values = [reader(name)(whole(shapes[name])) for name in names]
        return values[0] if len(values) == 1 else torch.cat(values)

    for stored, by_row in names_by_row.items():
        names = [by_row[row] for row in sorted(by_row)]
        weights = [WeightName(part, name) for name in names]
        shape = shapes[names[0]]
        if stored.pieces == 1:
            if len(names) > 1:
                shape = (sum(shapes[name][0] for name in names), *shape[1:])
            yield single(stored.key, shape, dtype, weights, partial(stacked, names))
            continue
        rows = shape[0] // stored.pieces
        for piece, key in enumerate(stored.keys()):
            box = (slice(piece * rows, (piece + 1) * rows), *whole(shape[1:]))
            yield single(key, (rows, *shape[1:]), dtype, weights, partial(reader(names[0]), box))


def write_weights(folder: Path, bundles: Iterable[Bundle]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    keys_by_shard: list[list[str]] = []
    total_bytes = 0
    for shard in _in_shards(bundles):  # a file's name holds their count, so they are named in the end
        save_file(shard, folder / str(len(keys_by_shard)), {"format": "pt"})
        keys_by_shard.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
    if len(keys_by_shard) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return

    weight_map: dict[str, str] = {}
    for number, keys in enumerate(keys_by_shard):
        name = f"model-{number + 1:05}-of-{len(keys_by_shard):05}.safetensors"
        (folder / str(number)).rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")


def _in_shards(bundles: Iterable[Bundle]) -> Iterator[dict[str, Tensor]]:
    """One dictionary, filled again and again, so that two shards are never in memory."""
    shard: dict[str, Tensor] = {}
    size = 0
    for bundle in bundles:
        shard |= bundle.make(bundle.dtype)
        size += bundle.nbytes
        if size >= SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
    if shard:
        yield shard

"""Writing a run's weights as safetensors under transformers' keys, without ever holding all of them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from motley.engine.checkpoint.stored import StoredPart
from motley.models.blueprint import Stored, whole

SHARD_BYTES = 2**31
Tensors = Iterator[tuple[str, Tensor]]


def stored_tensors(part: StoredPart) -> Tensors:
    """A part's weights under transformers' keys, with LoRA merged, read one at a time."""
    names_by_row: dict[Stored, dict[int, str]] = defaultdict(dict)  # of the weights in each stored tensor
    for name, shape in part.shapes.items():
        if name not in part.spec.adapter_names:
            stored = part.spec.blueprint.stored(name, shape)
            names_by_row[stored._replace(row=0)][stored.row] = name

    for stored, names in names_by_row.items():
        if stored.partial:
            yield stored.key, torch.cat([_read_piece(part, names[row]) for row in sorted(names)])
            continue
        for piece, key in enumerate(stored.keys()):
            yield key, _read_piece(part, names[0], piece, stored.pieces)


def _read_piece(part: StoredPart, name: str, piece: int = 0, pieces: int = 1) -> Tensor:
    """One of so many equal runs of a weight's rows."""
    box = whole(part.shapes[name])
    if pieces > 1:
        rows = box[0].stop // pieces
        box = (slice(piece * rows, (piece + 1) * rows), *box[1:])
    return part.merged(name)(box)


def write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    keys_by_shard: list[list[str]] = []
    total_bytes = 0
    for shard in _in_shards(tensors):  # a file's name holds their count, so they are named in the end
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
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def _in_shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """One dictionary, filled again and again, so that two shards are never in memory."""
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        shard[name] = tensor.detach().contiguous()
        size += tensor.nbytes
        if size >= SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
    if shard:
        yield shard

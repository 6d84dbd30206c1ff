"""The weights that the ranks hold, as the whole tensors that an export of them would have."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from motley.data.sample_builder import SampleBuilder
from motley.engine.checkpoint.format import weight_pieces
from motley.engine.checkpoint.pieces import Piece, intersection, relative_to
from motley.engine.checkpoint.stored import StoredPart
from motley.engine.rank import Rank
from motley.engine.runtime.world import World
from motley.exports.forms import whole_forms
from motley.models.assembly import Assembly
from motley.models.blueprint import Box, Fill, extent
from motley.models.linear import adapter_names


class LivePieces:
    """Reads what a checkpoint would hold from the ranks themselves. All ranks make one, and read the same boxes."""

    def __init__(self, pieces: Iterable[Piece], world: World) -> None:
        self._world = world
        own = {name: (box, values) for name, box, values in pieces if values.numel()}
        self._own = {name: values for name, (_, values) in own.items()}
        self._boxes: dict[str, dict[int, Box]] = defaultdict(dict)  # by name, and then by rank
        for rank, boxes in enumerate(world.gather({name: box for name, (box, _) in own.items()})):
            for name, box in boxes.items():
                self._boxes[name][rank] = box

    def fill(self, name: str) -> Fill | None:
        return partial(self._read, name) if name in self._boxes else None

    def _read(self, name: str, box: Box) -> Tensor:
        """In fp32, on the host."""
        world = self._world
        values = torch.empty(extent(box), dtype=torch.float32)
        for rank, held_box in self._boxes[name].items():
            overlap = intersection(box, held_box)
            if any(size <= 0 for size in extent(overlap)):
                continue
            piece = torch.empty(extent(overlap), dtype=torch.float32, device=world.device)
            if rank == world.rank:
                piece.copy_(self._own[name][relative_to(overlap, held_box)])
            if world.everyone.size > 1:
                dist.broadcast(piece, rank, world.everyone.handle)
            values[relative_to(overlap, box)] = piece
        return values


@dataclass(frozen=True)
class _Description:
    folder: Path
    assembly: Assembly
    builder: SampleBuilder


class PublishedWeights:
    """All ranks make one, and call it alike."""

    def __init__(self, rank: Rank, builder: SampleBuilder) -> None:
        assembly = rank.job.assembly
        live = LivePieces(weight_pieces(rank.parts.values()), rank.world)
        self._run = _Description(Path(assembly.recipe.output), assembly, builder)
        self._parts = {name: StoredPart(spec, live) for name, spec in assembly.parts().items()}
        changing = [weight.name for part in rank.parts.values() for weight in part.changing]
        self._changing = {name for names in rank.world.gather(changing) for name in names}

    def tensors(self, dtype: torch.dtype | None, trained_only: bool) -> Iterator[tuple[str, Tensor]]:
        form = next(whole_forms(self._run, self._parts, dtype))
        for subfolder, tensors in form.tensors.items():
            for bundle in tensors.bundles:
                if trained_only and not any(self._changes(*weight) for weight in bundle.weights):
                    continue
                for key, tensor in bundle.make(bundle.dtype).items():
                    yield f"{subfolder}/{key}" if subfolder else key, tensor

    def _changes(self, part: str, name: str) -> bool:
        return any(f"{part}.{each}" in self._changing for each in (name, *adapter_names(name)))

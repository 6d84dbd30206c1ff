"""Where the documents of a pack begin and end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from motley.schedule.sizes import ragged_range

TILE = 64  # rows that attention takes together


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A host array on the device. The copy to a GPU goes through pinned memory, so the host does not wait."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@dataclass(frozen=True)
class Documents:
    lengths: tuple[int, ...]
    starts: Tensor  # [documents + 1], int32
    span: Tensor  # [longest, 0]: as a size, it can vary without the compiler making a new program
    tiles: Tensor  # [tiles, 3], int32: a document's first row, its length, and a tile's position in it; late ones first

    @staticmethod
    def of(lengths: Sequence[int], device: torch.device) -> "Documents":
        sizes = np.array(lengths, dtype=np.int64)
        edges, counts = np.cumsum([0, *lengths], dtype=np.int32), -(-sizes // TILE)
        tiles = np.stack([edges[:-1].repeat(counts), sizes.repeat(counts), TILE * ragged_range(counts)], axis=1)
        tiles = np.pad(tiles[np.argsort(-tiles[:, 2], kind="stable")], ((0, 1), (0, 0)))  # so there is never just 1
        longest = max([2, *lengths])  # the compiler would treat 1 as a special case
        starts = to_device(edges, device)
        return Documents(
            tuple(lengths), starts, starts.new_empty((longest, 0)), to_device(tiles.astype(np.int32), device)
        )

    @property
    def longest(self) -> int:
        """An upper bound."""
        return self.span.shape[0]

"""Where the documents of a pack begin and end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from motley.schedule.sizes import ragged_range

TILE_TOKENS = 64  # the tokens of one document that a program of the attention kernel takes


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copies a host array to the device. The copy to a GPU goes through pinned memory, so the host does not wait."""
    tensor = torch.as_tensor(array)
    if device.type != "cuda":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


@dataclass(frozen=True)
class Documents:
    lengths: tuple[int, ...]
    starts: Tensor  # [documents + 1], int32: flash-attention's `cu_seqlens`
    longest_as_shape: Tensor  # [longest, 0]: a size, unlike an integer, can vary without a recompilation
    tiles: Tensor  # [tiles, 3], int32: see `_tile_table`

    @staticmethod
    def of(lengths: Sequence[int], device: torch.device) -> "Documents":
        host_starts = np.cumsum([0, *lengths], dtype=np.int32)
        starts = to_device(host_starts, device)
        longest = max([2, *lengths])  # the compiler would specialise on a size of 1
        return Documents(
            lengths=tuple(lengths),
            starts=starts,
            longest_as_shape=starts.new_empty((longest, 0)),
            tiles=to_device(_tile_table(host_starts[:-1], np.array(lengths, dtype=np.int64)), device),
        )

    @property
    def longest(self) -> int:
        """An upper bound on the documents' lengths: flash-attention's `max_seqlen`."""
        return self.longest_as_shape.shape[0]


def _tile_table(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A row for each tile: its document's start, that document's length, and the tile's offset in the document.

    Tiles with the largest offsets come first, since they have the most keys to attend to.
    """
    tile_counts = -(-lengths // TILE_TOKENS)
    offsets = TILE_TOKENS * ragged_range(tile_counts)
    table = np.stack([starts.repeat(tile_counts), lengths.repeat(tile_counts), offsets], axis=1)
    table = table[np.argsort(-offsets, kind="stable")]
    # One empty tile is added, since the compiler would specialise on a table of a single row.
    return np.pad(table, ((0, 1), (0, 0))).astype(np.int32)

"""Where the documents of a pack begin and end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from motley.schedule.sizes import ragged_range

TILE_TOKENS = 64  # the tokens of one document that a program of an attention kernel takes
WIDE_TILE_TOKENS = 128  # the same, for the kernels that have room for more


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copies a host array to the device. The copy to a GPU goes through pinned memory, so the host does not wait."""
    tensor = torch.as_tensor(array)
    if device.type != "cuda":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def take_rows(x: Tensor, rows: np.ndarray) -> Tensor:
    """`x[rows]`. Where those are all rows in their order, as on one rank, neither pass copies anything."""
    if np.array_equal(rows, np.arange(len(x))):
        return x
    return x.index_select(0, to_device(rows, x.device))


@dataclass(frozen=True)
class Documents:
    lengths: tuple[int, ...]
    starts: Tensor  # [documents + 1], int32: flash-attention's `cu_seqlens`
    longest_as_shape: Tensor  # [longest, 0]: a size, unlike an integer, can vary without a recompilation
    tiles: Tensor  # [tiles, 4], int32: see `_tile_table`
    wide_tiles: Tensor  # the same, of WIDE_TILE_TOKENS each
    first_tiles: Tensor  # int32: the rows of `tiles` that begin a document. Its later tiles are in the rows before

    @staticmethod
    def of(lengths: Sequence[int], device: torch.device) -> "Documents":
        host_lengths = np.array(lengths, dtype=np.int64)
        starts = to_device(np.cumsum([0, *lengths], dtype=np.int32), device)
        longest = max([2, *lengths])  # the compiler would specialise on a size of 1
        tiles = _tile_table(host_lengths, TILE_TOKENS)
        return Documents(
            lengths=tuple(lengths),
            starts=starts,
            longest_as_shape=starts.new_empty((longest, 0)),
            tiles=to_device(tiles, device),
            wide_tiles=to_device(_tile_table(host_lengths, WIDE_TILE_TOKENS), device),
            first_tiles=to_device(np.flatnonzero(tiles[:, 2] == 0).astype(np.int32), device),
        )

    @property
    def longest(self) -> int:
        """An upper bound on the documents' lengths: flash-attention's `max_seqlen`."""
        return self.longest_as_shape.shape[0]


def _tile_table(lengths: np.ndarray, tile_tokens: int) -> np.ndarray:
    """A row for each tile: its document's start and length, the tile's offset in it, and its document's padded start.

    That is where the document would start if all were padded to whole wide tiles.

    A document's tiles stand together, so that they find its keys and values in the L2 cache. Those with the most work
    come first: the longest documents', and in each the last, which under a causal mask has the most keys.
    """
    padded_lengths = -(-lengths // WIDE_TILE_TOKENS) * WIDE_TILE_TOKENS
    starts = np.cumsum(lengths) - lengths
    padded_starts = np.cumsum(padded_lengths) - padded_lengths
    tile_counts = -(-lengths // tile_tokens)
    document = np.arange(len(lengths)).repeat(tile_counts)
    offsets = tile_tokens * ragged_range(tile_counts)
    table = np.stack([starts[document], lengths[document], offsets, padded_starts[document]], axis=1)
    table = table[np.lexsort((-offsets, document, -lengths[document]))]
    # One empty tile is added, since the compiler would specialise on a table of a single row.
    return np.pad(table, ((0, 1), (0, 0))).astype(np.int32)

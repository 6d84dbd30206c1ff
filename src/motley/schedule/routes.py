"""The feature exchange's routes: which rows go from which rank to which rank and position.

Gradients take the same routes backwards.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from motley.schedule.placement import Placement
from motley.schedule.sizes import ragged_range
from motley.schedule.topology import Grid, Topology


@dataclass(frozen=True)
class Route:
    """One rank's part in one exchange. The counts are an all-to-all's split sizes, over `Topology.exchange_ranks`."""

    sent: np.ndarray  # the rows of its replica's features that this rank projects, in the order it sends them
    send_counts: tuple[int, ...]
    receive_counts: tuple[int, ...]
    microbatch: np.ndarray  # of each received row
    position: np.ndarray  # of each received row, in this rank's slice of the pack


class _RowPaths(NamedTuple):
    """Both ends of some feature rows. Every field is [rows]."""

    source_rank: np.ndarray
    source_row: np.ndarray  # among the features of the sender's replica
    target_rank: np.ndarray
    microbatch: np.ndarray
    position: np.ndarray  # in the receiver's slice of the pack


def route(placement: Placement, topology: Topology, encoder: str, rank: int) -> Route:
    """What `rank` sends and receives when one wave of an encoder's features is exchanged."""
    encoder_grid = topology.encoders[encoder]
    members = np.array(topology.exchange_ranks(encoder))

    encoded_here = placement.source == _replica_of(rank, encoder_grid)
    outgoing = _row_paths(placement, encoded_here, encoder_grid, topology.llm)
    sent = np.flatnonzero(outgoing.source_rank == rank)
    sent = sent[np.argsort(outgoing.target_rank[sent], kind="stable")]

    # Items are ordered by replica and rows by slice, so these already stand in the order of their senders.
    needed_here = placement.target == _replica_of(rank, topology.llm)
    incoming = _row_paths(placement, needed_here, encoder_grid, topology.llm)
    received = incoming.target_rank == rank

    return Route(
        sent=outgoing.source_row[sent],
        send_counts=_count_by_member(outgoing.target_rank[sent], members),
        receive_counts=_count_by_member(incoming.source_rank[received], members),
        microbatch=incoming.microbatch[received],
        position=incoming.position[received],
    )


def _replica_of(rank: int, grid: Grid) -> int:
    """The rank's replica, or -1, which no item has, for a rank outside the grid."""
    coord = grid.coord(rank)
    return -1 if coord is None else coord.replica


def _count_by_member(ranks: np.ndarray, members: np.ndarray) -> tuple[int, ...]:
    return tuple(np.bincount(np.searchsorted(members, ranks), minlength=len(members)).tolist())


def _row_paths(placement: Placement, chosen: np.ndarray, encoder: Grid, llm: Grid) -> _RowPaths:
    """The path of every row of the items that the mask `chosen` selects."""
    replica_rows = np.zeros(encoder.dp, dtype=np.int64)
    np.add.at(replica_rows, placement.source, placement.rows)
    replica_start = np.cumsum(replica_rows) - replica_rows
    item_start = np.cumsum(placement.rows) - placement.rows
    item_start_in_replica = item_start - replica_start[placement.source]

    # From here on, every array is [rows].
    # A pair's medium is encoded once, and each of its rows then goes to both sides.
    copies = np.where(placement.repeat > 0, 2, 1)
    paths_of_item = (placement.rows * copies)[chosen]
    item = np.repeat(np.flatnonzero(chosen), paths_of_item)
    row_in_item, side = np.divmod(ragged_range(paths_of_item), copies[item])

    # An encoder's tensor ranks each send a slice of their replica's rows.
    source_replica = placement.source[item]
    source_row = item_start_in_replica[item] + row_in_item
    source_tp_rank = source_row * encoder.tp // replica_rows[source_replica]

    # The LLM's context and tensor ranks each hold a slice of their replica's pack.
    slice_length = placement.pack_tokens[item] // llm.slices
    position_in_pack = placement.position[item] + side * placement.repeat[item] + row_in_item
    target_slice, position = np.divmod(position_in_pack, slice_length)
    return _RowPaths(
        source_rank=np.array(encoder.ranks)[source_replica * encoder.tp + source_tp_rank],
        source_row=source_row,
        target_rank=np.array(llm.stage(0))[placement.target[item] * llm.slices + target_slice],
        microbatch=placement.microbatch[item],
        position=position,
    )

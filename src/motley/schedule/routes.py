"""Which feature rows go from which rank to which rank and position. Gradients take the same routes backwards."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from motley.schedule.placement import Placement
from motley.schedule.sizes import ragged_range
from motley.schedule.topology import Topology


@dataclass(frozen=True)
class Route:
    """One rank's part in one exchange. Counts are by member of `Topology.exchange_ranks`."""

    sent: np.ndarray  # the rows of its replica's features that this rank projects, in the order it sends them
    send_counts: tuple[int, ...]
    receive_counts: tuple[int, ...]
    microbatch: np.ndarray  # of each received row
    position: np.ndarray  # of each received row, in this rank's slice of the pack


class _Rows(NamedTuple):
    source: np.ndarray  # rank
    row: np.ndarray  # among the features of the source's replica
    target: np.ndarray  # rank
    microbatch: np.ndarray
    position: np.ndarray


def route(placement: Placement, topology: Topology, encoder: str, rank: int) -> Route:
    members = np.array(topology.exchange_ranks(encoder))
    sender, receiver = topology.encoders[encoder].coord(rank), topology.llm.coord(rank)

    outgoing = _rows(placement, placement.source == (sender.replica if sender else -1), topology, encoder)
    mine = np.flatnonzero(outgoing.source == rank)
    mine = mine[np.argsort(outgoing.target[mine], kind="stable")]

    # Items are ordered by replica and rows by slice, so these already stand in the order of their senders.
    incoming = _rows(placement, placement.target == (receiver.replica if receiver else -1), topology, encoder)
    arriving = incoming.target == rank

    def counts(ranks: np.ndarray) -> tuple[int, ...]:
        return tuple(np.bincount(np.searchsorted(members, ranks), minlength=len(members)).tolist())

    return Route(
        sent=outgoing.row[mine],
        send_counts=counts(outgoing.target[mine]),
        receive_counts=counts(incoming.source[arriving]),
        microbatch=incoming.microbatch[arriving],
        position=incoming.position[arriving],
    )


def _rows(placement: Placement, chosen: np.ndarray, topology: Topology, encoder: str) -> _Rows:
    """Both ends of every row of the chosen items. An encoder's TP ranks each send a slice of their replica's rows."""
    grid, llm = topology.encoders[encoder], topology.llm
    totals = np.zeros(grid.dp, dtype=np.int64)
    np.add.at(totals, placement.source, placement.rows)
    first_row = np.cumsum(placement.rows) - placement.rows - (np.cumsum(totals) - totals)[placement.source]

    item = np.repeat(np.flatnonzero(chosen), placement.rows[chosen])
    offset = ragged_range(placement.rows[chosen])
    index, replica = first_row[item] + offset, placement.source[item]
    piece, position = np.divmod(placement.position[item] + offset, placement.pack_tokens[item] // llm.slices)
    return _Rows(
        source=np.array(grid.ranks)[replica * grid.tp + index * grid.tp // totals[replica]],
        row=index,
        target=np.array(llm.stage(0))[placement.target[item] * llm.slices + piece],
        microbatch=placement.microbatch[item],
        position=position,
    )

"""Which encoder replica takes which item."""

import heapq
from dataclasses import dataclass

import numpy as np

from motley.schedule.packs import Pack
from motley.schedule.sizes import Sizes


@dataclass(frozen=True)
class Placement:
    """One encoder's items in one wave, ordered by encoder replica. Every field is [items]."""

    item: np.ndarray  # its place in the batch's `Sizes`
    rows: np.ndarray
    source: np.ndarray  # the encoder replica
    target: np.ndarray  # the LLM replica
    microbatch: np.ndarray
    position: np.ndarray  # of its first row in its pack
    pack_tokens: np.ndarray


def place(
    sizes: Sizes, packs: tuple[tuple[Pack, ...], ...], wave_size: int, encoder: int, replicas: int, parity: int | None
) -> dict[int, Placement]:
    """By wave, for the waves in which this encoder has items. The costliest item goes to the least busy replica."""
    seats = _locate(sizes.tokens, packs)
    items = np.flatnonzero(sizes.item_encoder == encoder)
    waves = seats[sizes.item_sample[items], 0] // wave_size
    busy = [(0, replica) for replica in range(replicas)]  # carried from wave to wave, so that leftovers take turns
    placements = {}
    for wave in np.unique(waves).tolist():
        mine = items[waves == wave]
        mine = mine[np.argsort(-sizes.item_rows[mine], kind="stable")]
        sources = []
        rows = sizes.item_rows[mine]
        for cost in (rows * (parity + rows) if parity else rows).tolist():
            load, replica = busy[0]
            heapq.heapreplace(busy, (load + cost, replica))
            sources.append(replica)
        order = np.argsort(sources, kind="stable")
        mine = mine[order]
        microbatch, target, start, pack_tokens = seats[sizes.item_sample[mine]].T
        position = start + sizes.item_position[mine]
        source = np.array(sources)[order]
        placements[wave] = Placement(mine, sizes.item_rows[mine], source, target, microbatch, position, pack_tokens)
    return placements


def _locate(tokens: np.ndarray, packs: tuple[tuple[Pack, ...], ...]) -> np.ndarray:
    """[samples, 4]: microbatch, LLM replica, first position, and the pack's length."""
    lengths = tokens.tolist()
    seats = [(0, 0, 0, 0)] * len(lengths)
    for microbatch, replicas in enumerate(packs):
        for replica, pack in enumerate(replicas):
            start = 0
            for sample in pack.samples:
                seats[sample] = (microbatch, replica, start, pack.tokens)
                start += lengths[sample]
    return np.array(seats, dtype=np.int64).reshape(-1, 4)

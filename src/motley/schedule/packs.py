"""Whole samples packed into microbatches, balanced by cost over the LLM's replicas."""

import heapq
from dataclasses import dataclass

import numpy as np

from motley.schedule.topology import Grid

ATTENTION_PACE = 0.4  # of a matmul's, forward and backward together
MIN_SLICE = 2  # rows on a rank; the compiler would build a program of its own for 0 or 1


@dataclass(frozen=True)
class Packing:
    micro_tokens: int
    attention_parity: int = 2**14  # the document length at which attention costs as much as the layers' matmuls
    padded: bool = False  # the model runs a pack as a padded batch, so samples of like length belong together
    head_parity: int = 0  # the same length, for the head's matmul on a supervised token
    multiple: int = 1  # of the rows in a rank's slice


@dataclass(frozen=True)
class Pack:
    samples: tuple[int, ...]  # places in the batch
    filler: int  # tokens of a last document without loss
    tokens: int  # the filler included


def pack(
    tokens: np.ndarray, packing: Packing, grid: Grid, supervised: np.ndarray | int = 0
) -> tuple[tuple[Pack, ...], ...]:
    """Packs by [microbatch][replica]. A sample longer than `micro_tokens` has a pack to itself."""
    tokens = tokens.astype(np.int64)
    lengths: list[int] = tokens.tolist()
    longest_first: list[int] = np.argsort(-tokens, kind="stable").tolist()
    costs: list[int] = (tokens * (packing.attention_parity + tokens) + supervised * packing.head_parity).tolist()
    unit = grid.slices * packing.multiple
    room = max(packing.micro_tokens // unit, 1) * unit
    if packing.padded:
        groups = _by_length(longest_first, lengths, room)
        groups += [[] for _ in range(-len(groups) % grid.dp)]
    else:
        count = int(packs_needed(np.minimum(tokens, room).sum(), len(lengths), room, grid)) * grid.dp
        groups = _by_cost(longest_first, lengths, costs, room, count, grid.dp)
        if len(groups) > count:  # packs that were opened late are nearly empty
            groups = _by_cost(longest_first, lengths, costs, room, len(groups), grid.dp)

    # Replicas move in step, so packs of like cost run together, dealt back and forth to even out the totals.
    groups.sort(key=lambda group: -sum(costs[sample] for sample in group))
    packs = [_filled(group, lengths, unit) for group in groups]
    rounds = (packs[start : start + grid.dp] for start in range(0, len(packs), grid.dp))
    return tuple(tuple(dealt[:: -1 if number % 2 else 1]) for number, dealt in enumerate(rounds))


def packs_needed(tokens: np.ndarray, samples: int, room: int, grid: Grid) -> np.ndarray:
    """On each replica, for steps of so many tokens: enough to hold them, and to fill the pipeline's turns."""
    enough = -(-tokens // (room * grid.dp))
    turns = -(-enough // grid.pp) if grid.interleave > 1 else 1
    return np.maximum(enough, np.clip(turns * grid.pp, 1, max(samples // grid.dp, 1)))


def _by_cost(
    order: list[int], lengths: list[int], costs: list[int], room: int, count: int, growth: int
) -> list[list[int]]:
    """Each sample goes to the cheapest pack, or else to the emptiest; if neither has room, `growth` more open."""
    groups: list[list[int]] = [[] for _ in range(count)]
    used, spent = [0] * count, [0] * count
    cheapest, emptiest = [(0, at) for at in range(count)], [(0, at) for at in range(count)]

    def least(heap: list[tuple[int, int]], loads: list[int]) -> int:
        while heap[0][0] != loads[heap[0][1]]:
            heapq.heapreplace(heap, (loads[heap[0][1]], heap[0][1]))
        return heap[0][1]

    for sample in order:
        most = max(room - lengths[sample], 0)
        if used[at := least(cheapest, spent)] > most and used[at := least(emptiest, used)] > most:
            at = len(groups)
            for opened in range(at, at + growth):
                groups.append([])
                used.append(0)
                spent.append(0)
                heapq.heappush(cheapest, (0, opened))
                heapq.heappush(emptiest, (0, opened))
        groups[at].append(sample)
        used[at] += lengths[sample]
        spent[at] += costs[sample]
    return groups


def _by_length(order: list[int], lengths: list[int], room: int) -> list[list[int]]:
    groups: list[list[int]] = []
    for sample in order:
        if not groups or (len(groups[-1]) + 1) * lengths[groups[-1][0]] > room:
            groups.append([])
        groups[-1].append(sample)
    return groups


def _filled(samples: list[int], lengths: list[int], unit: int) -> Pack:
    real = sum(lengths[sample] for sample in samples)
    total = max(-(-real // unit), MIN_SLICE) * unit
    return Pack(tuple(samples), total - real, total)

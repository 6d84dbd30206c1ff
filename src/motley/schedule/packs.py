"""Sequence packing: whole samples go into packs, one for each LLM replica in each microbatch, balanced by cost."""

import heapq
from dataclasses import dataclass

import numpy as np

from motley.schedule.topology import Grid

ATTENTION_PACE = 0.4  # attention's FLOP/s as a share of a matmul's, forward and backward together
MIN_SLICE = 2  # rows on a rank; the compiler would specialise a program for 0 or 1


@dataclass(frozen=True)
class Packing:
    """How a model wants its samples packed.

    A sample costs `tokens × (attention_parity + tokens) + supervised × head_parity`, in units of one token's attention
    to one other.
    """

    micro_tokens: int
    attention_parity: int = 2**14  # the sample length at which attention takes as long as the layers' matmuls
    padded: bool = False  # the model runs a pack as a padded batch, so samples of like length belong together
    head_parity: int = 0  # the sample length at which a token's attention takes as long as the LM head on it
    multiple: int = 1  # a rank's slice of a pack has a multiple of so many rows


@dataclass(frozen=True)
class Pack:
    """What one LLM replica runs in one microbatch."""

    samples: tuple[int, ...]  # their indices in the batch
    filler: int  # tokens of padding, which form a last document without loss
    tokens: int  # the filler included


Packs = tuple[tuple[Pack, ...], ...]  # [microbatch][LLM replica]


def pack(tokens: np.ndarray, packing: Packing, grid: Grid, supervised: np.ndarray | int = 0) -> Packs:
    """Pack a batch whose samples have these lengths. A sample longer than `micro_tokens` has a pack to itself."""
    tokens = tokens.astype(np.int64)
    lengths: list[int] = tokens.tolist()
    longest_first: list[int] = np.argsort(-tokens, kind="stable").tolist()
    costs: list[int] = (tokens * (packing.attention_parity + tokens) + supervised * packing.head_parity).tolist()
    multiple = grid.slices * packing.multiple  # of a pack's length
    capacity = max(packing.micro_tokens // multiple, 1) * multiple

    if packing.padded:
        bins = _bins_by_length(longest_first, lengths, capacity)
        while len(bins) % grid.dp:
            bins.append([])
    else:
        total = np.minimum(tokens, capacity).sum()
        count = int(microbatches_needed(total, len(lengths), capacity, grid)) * grid.dp
        bins = _bins_by_cost(longest_first, lengths, costs, capacity, count=count, growth=grid.dp)
        if len(bins) > count:  # bins that were opened late are nearly empty, so start again with all of them open
            bins = _bins_by_cost(longest_first, lengths, costs, capacity, count=len(bins), growth=grid.dp)

    bins.sort(key=lambda samples: -sum(costs[sample] for sample in samples))
    return _deal([_with_filler(samples, lengths, multiple) for samples in bins], grid.dp)


def microbatches_needed(tokens: np.ndarray, samples: int, capacity: int, grid: Grid) -> np.ndarray:
    """For steps of so many tokens: enough microbatches to hold them, and to fill the pipeline if the samples allow."""
    to_hold = -(-tokens // (capacity * grid.dp))
    groups = -(-to_hold // grid.pp) if grid.interleave > 1 else 1  # an interleaved schedule runs groups of `pp`
    samples_per_replica = max(samples // grid.dp, 1)
    to_fill_pipeline = np.clip(groups * grid.pp, 1, samples_per_replica)
    return np.maximum(to_hold, to_fill_pipeline)


def _bins_by_cost(
    samples: list[int], lengths: list[int], costs: list[int], capacity: int, count: int, growth: int
) -> list[list[int]]:
    """Each sample goes to the cheapest of `count` bins, or else to the emptiest.

    If neither has room for it, `growth` more bins open.
    """
    bins: list[list[int]] = [[] for _ in range(count)]
    bin_tokens = [0] * count
    bin_costs = [0] * count
    by_tokens = [(0, index) for index in range(count)]  # heaps, for `least_loaded`
    by_cost = [(0, index) for index in range(count)]

    for sample in samples:
        fullest_allowed = max(capacity - lengths[sample], 0)
        chosen = least_loaded(by_cost, bin_costs)
        if bin_tokens[chosen] > fullest_allowed:
            chosen = least_loaded(by_tokens, bin_tokens)
        if bin_tokens[chosen] > fullest_allowed:
            chosen = len(bins)
            for index in range(chosen, chosen + growth):
                bins.append([])
                bin_tokens.append(0)
                bin_costs.append(0)
                heapq.heappush(by_tokens, (0, index))
                heapq.heappush(by_cost, (0, index))
        bins[chosen].append(sample)
        bin_tokens[chosen] += lengths[sample]
        bin_costs[chosen] += costs[sample]
    return bins


def least_loaded(heap: list[tuple[int, int]], loads: list[int]) -> int:
    """The bin with the least load. `heap` holds (load, bin); loads only grow, so stale entries are mended lazily."""
    while True:
        recorded_load, index = heap[0]
        if recorded_load == loads[index]:
            return index
        heapq.heapreplace(heap, (loads[index], index))


def _bins_by_length(longest_first: list[int], lengths: list[int], capacity: int) -> list[list[int]]:
    """Runs of samples that fit when each is padded to the run's first, which is its longest."""
    bins: list[list[int]] = []
    for sample in longest_first:
        has_room = bool(bins) and (len(bins[-1]) + 1) * lengths[bins[-1][0]] <= capacity
        if not has_room:
            bins.append([])
        bins[-1].append(sample)
    return bins


def _with_filler(samples: list[int], lengths: list[int], multiple: int) -> Pack:
    real = sum(lengths[sample] for sample in samples)
    total = max(-(-real // multiple), MIN_SLICE) * multiple
    return Pack(tuple(samples), filler=total - real, tokens=total)


def _deal(costliest_first: list[Pack], replicas: int) -> Packs:
    """Replicas move in step, so packs of like cost share a microbatch. Dealing back and forth evens out the totals."""
    microbatches: list[tuple[Pack, ...]] = []
    for start in range(0, len(costliest_first), replicas):
        packs = costliest_first[start : start + replicas]
        if len(microbatches) % 2:
            packs.reverse()
        microbatches.append(tuple(packs))
    return tuple(microbatches)

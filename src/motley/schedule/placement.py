"""Load balancing for encoders: which replica encodes which item."""

import heapq
from dataclasses import dataclass

import numpy as np

from motley.schedule.packs import Packs
from motley.schedule.sizes import Sizes

BUNDLES_A_REPLICA = 4  # a medium is cut into runs of pieces that cost about this share of a replica's work


@dataclass(frozen=True)
class Placement:
    """One encoder's items in one wave, ordered by encoder replica. Every field is [items]."""

    item: np.ndarray  # its index in the batch's `Sizes`
    rows: np.ndarray  # of features, each of which takes one of the LLM's tokens
    source: np.ndarray  # the encoder replica that encodes it
    target: np.ndarray  # the LLM replica that has its sample
    microbatch: np.ndarray
    position: np.ndarray  # of its first row in its pack
    pack_tokens: np.ndarray  # the length of that pack


def place(
    sizes: Sizes, packs: Packs, *, wave_size: int, encoder: int, replicas: int, attention_parity: int | None
) -> dict[int, Placement]:
    """By wave, for the waves in which this encoder has items. The costliest item goes to the least busy replica.

    `attention_parity` is as in `Packing`, in an item's rows. Without it, an item's cost is linear in its rows.
    """
    locations = _locate_samples(sizes.tokens, packs)
    all_items = np.flatnonzero(sizes.item_encoder == encoder)
    item_waves = locations[sizes.item_sample[all_items], 0] // wave_size
    # A heap of (load, replica). It is carried from wave to wave, so that replicas take turns at the leftovers.
    loads = [(0, replica) for replica in range(replicas)]

    placements = {}
    for wave in np.unique(item_waves).tolist():
        items = all_items[item_waves == wave]
        rows = sizes.item_rows[items]
        costs = rows * (attention_parity + rows) if attention_parity else rows
        bundle = _bundles(sizes, items, costs, replicas)
        bundle_costs = np.bincount(bundle, costs).astype(np.int64)
        costliest_first = np.argsort(-bundle_costs, kind="stable")
        bundle_sources = np.empty_like(costliest_first)
        bundle_sources[costliest_first] = _assign_to_least_loaded(bundle_costs[costliest_first], loads)
        in_order = np.argsort(-bundle_costs[bundle], kind="stable")
        items = items[in_order]
        sources = bundle_sources[bundle[in_order]]

        by_replica = np.argsort(sources, kind="stable")
        items = items[by_replica]
        microbatch, target, sample_start, pack_tokens = locations[sizes.item_sample[items]].T
        placements[wave] = Placement(
            item=items,
            rows=sizes.item_rows[items],
            source=sources[by_replica],
            target=target,
            microbatch=microbatch,
            position=sample_start + sizes.item_position[items],
            pack_tokens=pack_tokens,
        )
    return placements


def _bundles(sizes: Sizes, items: np.ndarray, costs: np.ndarray, replicas: int) -> np.ndarray:
    """Numbers the runs of items that go to one replica together.

    Each replica that has a piece of a medium must decode it. So a medium is cut up only where it is large.
    """
    if sizes.item_medium is None:
        return np.arange(len(items))
    begins_medium = np.ones(len(items), dtype=bool)
    begins_medium[1:] = (np.diff(sizes.item_sample[items]) != 0) | (np.diff(sizes.item_medium[items]) != 0)
    cost_before = np.cumsum(costs) - costs
    within_medium = cost_before - np.maximum.accumulate(np.where(begins_medium, cost_before, 0))
    largest = max(costs.sum() // (BUNDLES_A_REPLICA * replicas), 1)
    begins_bundle = begins_medium | (np.diff(within_medium // largest, prepend=0) != 0)
    return np.cumsum(begins_bundle) - 1


def _assign_to_least_loaded(costs: np.ndarray, loads: list[tuple[int, int]]) -> np.ndarray:
    """The replica of each item. The items' costs are added to the heap `loads`."""
    replicas = []
    for cost in costs.tolist():
        load, replica = loads[0]
        heapq.heapreplace(loads, (load + cost, replica))
        replicas.append(replica)
    return np.array(replicas)


def _locate_samples(tokens: np.ndarray, packs: Packs) -> np.ndarray:
    """[samples, 4]: each sample's microbatch, LLM replica, first position in its pack, and that pack's length."""
    lengths = tokens.tolist()
    locations = [(0, 0, 0, 0)] * len(lengths)
    for microbatch, by_replica in enumerate(packs):
        for replica, pack in enumerate(by_replica):
            start = 0
            for sample in pack.samples:
                locations[sample] = (microbatch, replica, start, pack.tokens)
                start += lengths[sample]
    return np.array(locations, dtype=np.int64).reshape(-1, 4)

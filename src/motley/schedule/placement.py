"""Load balancing for encoders: which replica encodes which item."""

from dataclasses import dataclass

import numpy as np

from motley.schedule.balance import NOWHERE, Balancer
from motley.schedule.packs import Packs
from motley.schedule.sizes import Sizes
from motley.schedule.topology import Grid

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
    repeat: np.ndarray  # how many tokens later its rows are needed again, or 0


def place(
    sizes: Sizes,
    packs: Packs,
    *,
    wave_size: int,
    encoder: int,
    grid: Grid,
    llm: Grid,
    machines: np.ndarray,
    attention_parity: int | None,
) -> dict[int, Placement]:
    """By wave, for the waves in which this encoder has items. An item's home is the rank that needs its first row.

    `machines` gives each rank's. `attention_parity` is as in `Packing`, in an item's rows. Without it, an item's cost
    is linear in its rows.
    """
    locations = _locate_samples(sizes.tokens, packs)
    microbatch, target, sample_start, pack_tokens = locations[sizes.item_sample].T
    position = sample_start + sizes.item_position
    home_rank = np.array(llm.stage(0))[target * llm.slices + position * llm.slices // pack_tokens]
    replica_on = np.full(len(machines), NOWHERE)
    replica_on[list(grid.ranks)] = np.arange(len(grid.ranks)) // grid.tp
    balancer = Balancer(machines[list(grid.ranks[:: grid.tp])].tolist())

    all_items = np.flatnonzero(sizes.item_encoder == encoder)
    item_waves = microbatch[all_items] // wave_size
    repeats = sizes.item_repeats()
    placements = {}
    for wave in np.unique(item_waves).tolist():
        items = all_items[item_waves == wave]
        rows = sizes.item_rows[items]
        costs = rows * (attention_parity + rows) if attention_parity else rows
        bundle = _bundles(sizes, items, costs, grid.dp)
        bundle_costs = np.bincount(bundle, costs).astype(np.int64)
        costliest_first = np.argsort(-bundle_costs, kind="stable")
        homes = home_rank[items[np.searchsorted(bundle, costliest_first)]]
        bundle_sources = np.empty_like(costliest_first)
        bundle_sources[costliest_first] = balancer.assign(
            bundle_costs[costliest_first].tolist(), replica_on[homes].tolist(), machines[homes].tolist()
        )

        sources = bundle_sources[bundle]
        by_replica = np.lexsort((-bundle_costs[bundle], sources))
        items = items[by_replica]
        placements[wave] = Placement(
            item=items,
            rows=sizes.item_rows[items],
            source=sources[by_replica],
            target=target[items],
            microbatch=microbatch[items],
            position=position[items],
            pack_tokens=pack_tokens[items],
            repeat=repeats[items],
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

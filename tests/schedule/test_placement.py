"""How far items travel, and how evenly they load the encoder's replicas, on machines of eight ranks."""

import heapq

import numpy as np
import pytest

from motley.schedule.packs import Packing
from motley.schedule.plan import StepScheduler
from motley.schedule.sizes import Sizes, ragged_range
from motley.schedule.topology import Grid, Topology

PARITY = 691  # of SigLIP so400m with merged patches
IMAGE_ROWS = {
    "uniform": lambda rng, count: rng.integers(64, 1025, count),
    "mostly small": lambda rng, count: np.exp(rng.uniform(np.log(16), np.log(1024), count)).astype(int),
    "alike": lambda rng, count: np.full(count, 256),
}


def drawn(samples, kind):
    """Each sample has up to four images, and then text."""
    rng = np.random.default_rng(0)
    counts = rng.integers(5, size=samples)
    owners = np.repeat(np.arange(samples), counts)
    rows = IMAGE_ROWS[kind](rng, len(owners))
    text = rng.lognormal(6.5, 0.7, samples).astype(int) + 1
    starts = rows.cumsum() - rows
    positions = starts - starts[np.arange(len(rows)) - ragged_range(counts)]
    return Sizes(np.bincount(owners, rows, samples).astype(int) + text, text, owners, 0 * rows, positions, rows)


def placed(sizes, llm, encoder):
    """All in one wave."""
    world = max(llm.ranks + encoder.ranks) + 1
    machines = tuple(rank // 8 for rank in range(world))
    topology = Topology(world, llm, {"a": encoder})
    scheduler = StepScheduler(topology, Packing(16384), 100, item_parities={"a": PARITY}, machines=machines)
    (placement,) = scheduler.plan(sizes).placements["a"].values()
    return placement


def assert_as_even_as_without_homes(placement, replicas):
    """Against the longest-processing-time rule, which gives the costliest item to the idlest of all replicas."""
    costs = placement.rows * (PARITY + placement.rows)
    loads = [0] * replicas
    for cost in sorted(costs.tolist(), reverse=True):
        heapq.heapreplace(loads, loads[0] + cost)
    assert np.bincount(placement.source, costs).max() <= 1.005 * max(loads)


@pytest.mark.parametrize("kind", IMAGE_ROWS)
@pytest.mark.parametrize(("world", "tp", "samples_a_rank"), [(64, 1, 4), (512, 1, 4), (512, 4, 8), (4096, 1, 8)])
def test_few_images_leave_their_machine(world, tp, samples_a_rank, kind):
    ranks = tuple(range(world))
    placement = placed(drawn(samples_a_rank * world, kind), Grid(ranks, world // tp, tp=tp), Grid(ranks, world))
    leaves = placement.source // 8 != placement.target * tp // 8
    assert leaves.mean() < 0.1
    assert placement.rows[leaves].sum() < 0.1 * placement.rows.sum()
    assert (placement.source // tp == placement.target).mean() > 0.4
    rows = np.bincount(placement.source, placement.rows)  # which set a replica's memory
    assert rows.max() < 1.2 * rows.mean()
    assert_as_even_as_without_homes(placement, world)


@pytest.mark.parametrize("kind", IMAGE_ROWS)
@pytest.mark.parametrize("encoder_ranks", [range(64), range(64, 84), range(12, 40)])
def test_replicas_far_from_the_first_stage_take_their_share(encoder_ranks, kind):
    llm, encoder = Grid(tuple(range(64)), 16, pp=4), Grid(tuple(encoder_ranks), len(encoder_ranks))
    assert_as_even_as_without_homes(placed(drawn(256, kind), llm, encoder), encoder.dp)


def test_no_item_moves_where_the_load_is_even():
    ones, ranks = np.ones(64, dtype=int), tuple(range(16))
    sizes = Sizes(100 * ones, ones, np.arange(64), 0 * ones, ones, 50 * ones)
    placement = placed(sizes, Grid(ranks, 16), Grid(ranks, 16))
    assert (placement.source == placement.target).all()

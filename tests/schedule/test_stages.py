from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from motley.schedule import actions
from motley.schedule.order import global_order
from motley.schedule.stages import balanced_stages
from motley.schedule.topology import Grid


@given(st.lists(st.integers(1, 40), min_size=1, max_size=10), st.integers(1, 5))
def test_the_costliest_stage_is_as_cheap_as_in_any_split(costs, stages):
    stages = min(stages, len(costs))
    split = balanced_stages(tuple(costs), stages, 1)
    assert [layer for own in split for layer in own] == list(range(len(costs)))
    assert len(split) == stages and all(split)
    every = (pairwise([0, *edges, len(costs)]) for edges in combinations(range(1, len(costs)), stages - 1))
    least = min(max(sum(costs[start:stop]) for start, stop in edges) for edges in every)
    assert max(sum(costs[layer] for layer in own) for own in split) == least


def test_interleaved_stages_even_out_their_ranks():
    costs = (*[10] * 35, 50)  # a head of four layers
    split = balanced_stages(costs, 4, 2)
    assert [sum(costs[layer] for own in split[rank::4] for layer in own) for rank in range(4)] == [100] * 4


@pytest.mark.parametrize(("pp", "interleave", "count"), [(4, 1, 8), (4, 2, 8), (3, 4, 6), (2, 3, 2)])
def test_interleaving_divides_the_bubble(pp, interleave, count):
    """Narayanan and others (2021) give (pp - 1) / interleave microbatches. Here each pass starts once it can."""
    grid, free, ends = Grid(tuple(range(pp)), pp=pp, interleave=interleave), np.zeros(pp), {}
    for action in global_order(count, grid, 1, [], backward=True):
        if isinstance(action, actions.StageAction):
            backward, stage, microbatch = isinstance(action, actions.Backward), action.stage, action.microbatch
            needed = ends.get(type(action)(stage + (1 if backward else -1), microbatch), 0)
            free[stage % pp] = ends[action] = max(free[stage % pp], needed) + (1 + backward) / interleave
    assert free.max() == pytest.approx(3 * (count + (pp - 1) / interleave))

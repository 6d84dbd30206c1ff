"""The partition of the LLM's layers into pipeline stages. With interleaving, these are the virtual stages."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

from motley.errors import MotleyError
from motley.recipe import Layout
from motley.schedule.topology import share


def split_layers(costs: Sequence[int], layout: Layout) -> tuple[range, ...]:
    """The layers of each stage: as `layout.stages` says, or else balanced by the layers' costs."""
    layers = len(costs)
    stages = layout.pp * layout.interleave
    if stages > layers:
        key = "pp" if layout.pp > layers else "interleave"
        raise MotleyError(f"llm.layout.{key}: {stages} stages, but the model has {layers} layers; use at most that")
    if layout.stages is None:
        return balanced_stages(tuple(costs), layout.pp, layout.interleave)
    if len(layout.stages) != stages or sum(layout.stages) != layers:
        factors = f"pp {layout.pp}"
        if layout.interleave > 1:
            factors += f" × interleave {layout.interleave}"
        even = [len(share(layers, stages, stage)) for stage in range(stages)]
        raise MotleyError(
            f"llm.layout.stages: {list(layout.stages)} must be one layer count for each of {factors} stages "
            f"and sum to the model's {layers} layers, as {even} does"
        )
    return _ranges_between([0, *accumulate(layout.stages)])


@lru_cache(maxsize=2**10)
def balanced_stages(costs: tuple[int, ...], pp: int, interleave: int) -> tuple[range, ...]:
    """The costliest stage is as cheap as can be, and then the stages are as even as can be.

    With interleaving, layers then move between stages for as long as that relieves the busiest ranks.
    """
    cumulative = np.cumsum([0, *costs])
    boundaries = _best_boundaries(cumulative, pp * interleave)
    if interleave > 1:
        boundaries = _even_out_ranks(boundaries, cumulative, pp)
    return _ranges_between(boundaries)


def _best_boundaries(cumulative: np.ndarray, stages: int) -> list[int]:
    """The first layer of each stage, and then the number of layers. Two dynamic programs add a stage at a time."""
    positions = np.arange(len(cumulative))
    has_layers = positions[:, None] < positions
    stage_cost = np.where(has_layers, cumulative - cumulative[:, None], np.inf)  # [first layer, one past the last]

    # For each number of layers, the least that the costliest of the stages so far can cost.
    bottleneck = stage_cost[0]
    for _ in range(stages - 1):
        bottleneck = np.maximum(bottleneck[:, None], stage_cost).min(axis=0)

    # Among the splits that reach that bound, the one with the least sum of squares.
    squares = np.where(stage_cost <= bottleneck[-1], stage_cost * stage_cost, np.inf)
    least_sum = squares[0]
    best_starts = []  # for each stage but the first: where it starts, given where it stops
    for _ in range(stages - 1):
        sums = least_sum[:, None] + squares
        best_starts.append(sums.argmin(axis=0))  # of equals the earliest: late stages hold fewer microbatches
        least_sum = sums.min(axis=0)

    boundaries = [len(cumulative) - 1]
    for starts in reversed(best_starts):
        boundaries.insert(0, int(starts[boundaries[0]]))
    return [0, *boundaries]


def _even_out_ranks(boundaries: list[int], cumulative: np.ndarray, pp: int) -> list[int]:
    """A local search: a stage of the busiest rank gives up one layer to any other stage, until no such move helps."""

    def costs(candidate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        by_stage = np.diff(cumulative[candidate])
        return by_stage.reshape(-1, pp).sum(axis=0), by_stage

    def imbalance(candidate: np.ndarray) -> tuple[list[int], list[int]]:
        by_rank, by_stage = costs(candidate)
        return sorted(by_rank.tolist(), reverse=True), sorted(by_stage.tolist(), reverse=True)

    current = np.array(boundaries)
    while True:
        layer_counts = np.diff(current)
        by_rank, _ = costs(current)
        candidates = [current]
        for giver in range(int(by_rank.argmax()), len(layer_counts), pp):
            if layer_counts[giver] == 1:
                continue
            for taker in range(len(layer_counts)):
                moved = layer_counts.copy()
                moved[giver] -= 1
                moved[taker] += 1
                candidates.append(np.cumsum([0, *moved]))
        best = min(candidates, key=imbalance)
        if best is current:
            return current.tolist()
        current = best


def _ranges_between(boundaries: Sequence[int]) -> tuple[range, ...]:
    return tuple(range(start, stop) for start, stop in pairwise(boundaries))

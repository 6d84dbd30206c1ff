"""Which layers make which pipeline stage."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

from motley.errors import MotleyError
from motley.recipe import Layout
from motley.schedule.topology import share


def split_layers(costs: Sequence[int], layout: Layout) -> tuple[range, ...]:
    """As the layout says, or else by the layers' costs."""
    layers, stages = len(costs), layout.pp * layout.interleave
    sizes = f"pp {layout.pp}" + f" × interleave {layout.interleave}" * (layout.interleave > 1)
    if stages > layers:
        key = "pp" if layout.pp > layers else "interleave"
        raise MotleyError(f"llm.layout.{key}: {stages} stages, but the model has {layers} layers; use at most that")
    if layout.stages is None:
        return balanced(tuple(costs), layout.pp, layout.interleave)
    if len(layout.stages) != stages or sum(layout.stages) != layers:
        even = [len(share(layers, stages, stage)) for stage in range(stages)]
        raise MotleyError(
            f"llm.layout.stages: {list(layout.stages)} must be one layer count for each of {sizes} stages "
            f"and sum to the model's {layers} layers, as {even} does"
        )
    return _between([0, *accumulate(layout.stages)])


@lru_cache(maxsize=2**10)
def balanced(costs: tuple[int, ...], pp: int, interleave: int) -> tuple[range, ...]:
    """The costliest stage is as cheap as can be, and then the stages are as even as can be.

    Where ranks have several stages, layers then move along for as long as that relieves the busiest ranks.
    """
    ends, count = np.cumsum([0, *costs]), pp * interleave
    spans = np.where(np.less.outer(*[np.arange(len(ends))] * 2), ends - ends[:, None], np.inf)  # [start, stop]
    worst = spans[0]
    for _ in range(count - 1):
        worst = np.maximum(worst[:, None], spans).min(axis=0)
    squares = np.where(spans <= worst[-1], spans * spans, np.inf)
    totals, starts = squares[0], []
    for _ in range(count - 1):
        options = totals[:, None] + squares
        starts.append(options.argmin(axis=0))  # of equals the earliest: late stages hold fewer microbatches
        totals = options.min(axis=0)
    edges = [len(costs)]
    for start in reversed(starts):
        edges.insert(0, int(start[edges[0]]))
    return _between(_evened([0, *edges], ends, pp) if interleave > 1 else [0, *edges])


def _evened(edges: list[int], ends: np.ndarray, pp: int) -> list[int]:
    def unevenness(own: np.ndarray) -> tuple[list[int], list[int]]:
        stages = np.diff(ends[own])
        return sorted(stages.reshape(-1, pp).sum(axis=0).tolist())[::-1], sorted(stages.tolist())[::-1]

    best = np.array(edges)
    while True:
        options, sizes = [best], np.diff(best)
        by_rank = np.diff(ends[best]).reshape(-1, pp).sum(axis=0)
        for giver in (at for at in range(int(by_rank.argmax()), len(sizes), pp) if sizes[at] > 1):
            for taker in range(len(sizes)):
                moved = sizes + (np.arange(len(sizes)) == taker) - (np.arange(len(sizes)) == giver)
                options.append(np.cumsum([0, *moved]))
        if (found := min(options, key=unevenness)) is best:
            return best.tolist()
        best = found


def _between(edges: Sequence[int]) -> tuple[range, ...]:
    return tuple(range(start, stop) for start, stop in pairwise(edges))

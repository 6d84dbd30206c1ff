"""The one global order of a step's events.

A clock of ticks lays out 1F1B: of P stages, stage s runs microbatch m forward at tick 2m + s and backward at tick
2m + 2P - 1 - s. With interleaving, a rank takes P microbatches through each of its stages in turn, as if they were
further microbatches. Encoders act between ticks, where a wave begins. The ticks only fix the order; nobody waits for
them.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from motley.recipe.schema import LLM
from motley.schedule import actions
from motley.schedule.actions import Action
from motley.schedule.topology import Grid


@dataclass(frozen=True)
class Lane:
    """An encoder's work in one step."""

    encoder: str
    waves: frozenset[int]  # those in which it has items
    trains: bool  # it, or its projector
    leads: bool  # it has ranks of its own, which work a wave ahead of the LLM
    prefetches: bool


def order(microbatches: int, grid: Grid, wave_size: int, lanes: list[Lane], backward: bool) -> tuple[Action, ...]:
    firsts = range(0, microbatches, wave_size)
    begins = {_forward_tick(grid, 0, first): wave for wave, first in enumerate(firsts)}
    ends = [_backward_tick(grid, 0, min(first + wave_size, microbatches) - 1) for first in firsts]

    events: list[Action] = [action for lane in lanes if lane.leads for action in _produce(lane, 0)]
    returned, last_begin = {lane.encoder: 0 for lane in lanes}, max(begins)

    def due(tick: float, asked: list[Lane]) -> list[tuple[str, int]]:
        """The waves that have come back through the first stage since these lanes last had theirs."""
        places, ready = [], bisect_left(ends, tick)
        for lane in (lane for lane in asked if lane.trains):
            places += [(lane.encoder, wave) for wave in range(returned[lane.encoder], ready) if wave in lane.waves]
            returned[lane.encoder] = ready
        return places

    for tick, passes in sorted(_passes(microbatches, grid, backward).items()):
        if tick in begins:
            events += _between_waves(lanes, begins[tick], due(tick, lanes))
        elif tick > last_begin:  # with nothing left to encode, an encoder's own ranks need not wait for the pipeline
            events += _learn(due(tick, [lane for lane in lanes if lane.leads]))
        events += [*passes, *_transfers(passes, grid)]
    events += _learn(due(math.inf, lanes))

    if backward:
        events.append(actions.Finish(LLM, grid.pp))
        events += [actions.Finish(lane.encoder, 1) for lane in lanes if lane.trains]
    return tuple(events)


def _forward_tick(grid: Grid, stage: int, microbatch: int) -> int:
    (turn, rank), (group, within) = divmod(stage, grid.pp), divmod(microbatch, grid.pp)
    return 2 * (group * grid.stages + turn * grid.pp + within) + rank


def _backward_tick(grid: Grid, stage: int, microbatch: int) -> int:
    """The forward passes' pattern in a mirror, starting just after the last stage's first."""
    return _forward_tick(grid, grid.stages - 1 - stage, microbatch) + _forward_tick(grid, grid.stages - 1, 0) + 1


def _passes(microbatches: int, grid: Grid, backward: bool) -> dict[int, list[actions.StageAction]]:
    by_tick: dict[int, list[actions.StageAction]] = defaultdict(list)
    for stage, microbatch in product(range(grid.stages), range(microbatches)):
        by_tick[_forward_tick(grid, stage, microbatch)].append(actions.Forward(stage, microbatch))
        if backward:
            by_tick[_backward_tick(grid, stage, microbatch)].append(actions.Backward(stage, microbatch))
    return by_tick


def _transfers(passes: list[actions.StageAction], grid: Grid) -> Iterator[Action]:
    onward = {own.stage: own.microbatch for own in passes if isinstance(own, actions.Forward)}
    back = {own.stage - 1: own.microbatch for own in passes if isinstance(own, actions.Backward)}
    for stage in sorted({*onward, *back} - {-1, grid.stages - 1}):
        yield actions.Transfer(stage, onward.get(stage), back.get(stage))


def _between_waves(lanes: list[Lane], wave: int, returns: list[tuple[str, int]]) -> Iterator[Action]:
    """Crossings come before the work that they release, so that encoders on different ranks work side by side."""
    leading, shared = [lane for lane in lanes if lane.leads], [lane for lane in lanes if not lane.leads]
    yield from (actions.Exchange(lane.encoder, wave) for lane in leading if wave in lane.waves)
    yield from _learn(returns)
    for lane in shared:
        yield from _produce(lane, wave)
    yield from (actions.Exchange(lane.encoder, wave) for lane in shared if wave in lane.waves)
    for lane in leading:
        yield from _produce(lane, wave + 1)
    for lane in lanes:
        if lane.prefetches and wave in lane.waves:
            yield actions.Prefetch(lane.encoder, wave + lane.leads)


def _learn(returns: list[tuple[str, int]]) -> list[Action]:
    return [kind(*place) for kind in (actions.Return, actions.EncoderBackward) for place in returns]


def _produce(lane: Lane, wave: int) -> Iterator[Action]:
    if wave in lane.waves:
        yield actions.Encode(lane.encoder, wave)
        yield actions.Project(lane.encoder, wave)

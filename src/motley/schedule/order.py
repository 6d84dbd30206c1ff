"""The one global order of a step's actions: a 1F1B pipeline schedule, with the encoders' work between its waves.

The schedule is laid out on ticks. Of P stages, stage s runs microbatch m forward at tick 2m + s, and backward at tick
2m + 2P - 1 - s. With interleaving, a rank takes P microbatches through each of its virtual stages in turn, as if they
were further microbatches. Encoders act before the tick at which a wave begins. The ticks only fix the order: no rank
waits for them.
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

EncoderWave = tuple[str, int]  # an encoder, and one of its waves


@dataclass(frozen=True)
class EncoderWork:
    """What one encoder has to do in a step."""

    name: str
    waves: frozenset[int]  # the waves in which it has items
    needs_gradients: bool  # it trains, or its projector does
    runs_ahead: bool  # it has ranks outside the LLM's, which work one wave ahead of the LLM
    prefetches: bool


def global_order(
    microbatches: int, grid: Grid, wave_size: int, encoders: list[EncoderWork], backward: bool
) -> tuple[Action, ...]:
    """All actions of a step. `grid` is the LLM's. Without `backward`, there are only forward passes."""
    wave_starting_at: dict[int, int] = {}  # by tick
    wave_end_ticks: list[int] = []
    for wave, first in enumerate(range(0, microbatches, wave_size)):
        last = min(first + wave_size, microbatches) - 1
        wave_starting_at[_forward_tick(grid, 0, first)] = wave
        wave_end_ticks.append(_backward_tick(grid, 0, last))
    last_wave_start = max(wave_starting_at)
    gradients = _PendingGradients(wave_end_ticks)
    running_ahead = [encoder for encoder in encoders if encoder.runs_ahead]

    events: list[Action] = []
    for encoder in running_ahead:
        events += _encoder_forward(encoder, 0)
    for tick, passes in sorted(_passes_by_tick(microbatches, grid, backward).items()):
        if tick in wave_starting_at:
            events += _before_wave(wave_starting_at[tick], encoders, gradients.take(tick, encoders))
        elif tick > last_wave_start:
            # With nothing left to encode, an encoder on separate ranks need not wait for the pipeline to drain.
            events += _encoder_backward(gradients.take(tick, running_ahead))
        events += passes
        events += _transfers_after(passes, grid)
    events += _encoder_backward(gradients.take(math.inf, encoders))

    if backward:
        events.append(actions.Finish(LLM, grid.pp))
        events += [actions.Finish(encoder.name, 1) for encoder in encoders if encoder.needs_gradients]
    return tuple(events)


class _PendingGradients:
    """Follows which waves' feature gradients are ready on the LLM's first stage, and have not been returned yet."""

    def __init__(self, wave_end_ticks: list[int]) -> None:
        self._wave_end_ticks = wave_end_ticks  # of each wave's last backward pass on the first stage
        self._returned: dict[str, int] = defaultdict(int)  # by encoder, how many waves

    def take(self, tick: float, encoders: list[EncoderWork]) -> list[EncoderWave]:
        """The waves of these encoders that have ended before `tick`. Each is given out once."""
        ended = bisect_left(self._wave_end_ticks, tick)
        ready: list[EncoderWave] = []
        for encoder in encoders:
            if encoder.needs_gradients:
                pending = range(self._returned[encoder.name], ended)
                ready += [(encoder.name, wave) for wave in pending if wave in encoder.waves]
                self._returned[encoder.name] = ended
        return ready


def _forward_tick(grid: Grid, stage: int, microbatch: int) -> int:
    chunk, pp_rank = divmod(stage, grid.pp)  # `chunk` counts a rank's virtual stages
    group, place_in_group = divmod(microbatch, grid.pp)  # microbatches go round in groups of `pp`
    return 2 * (group * grid.stages + chunk * grid.pp + place_in_group) + pp_rank


def _backward_tick(grid: Grid, stage: int, microbatch: int) -> int:
    """Backward passes mirror the forward passes, and begin just after the last stage's first forward pass."""
    last_stage = grid.stages - 1
    first_backward = _forward_tick(grid, last_stage, 0) + 1
    return first_backward + _forward_tick(grid, last_stage - stage, microbatch)


def _passes_by_tick(microbatches: int, grid: Grid, backward: bool) -> dict[int, list[actions.StageAction]]:
    by_tick: dict[int, list[actions.StageAction]] = defaultdict(list)
    for stage, microbatch in product(range(grid.stages), range(microbatches)):
        by_tick[_forward_tick(grid, stage, microbatch)].append(actions.Forward(stage, microbatch))
        if backward:
            by_tick[_backward_tick(grid, stage, microbatch)].append(actions.Backward(stage, microbatch))
    return by_tick


def _transfers_after(passes: list[actions.StageAction], grid: Grid) -> Iterator[Action]:
    """The transfers that carry the results of one tick's passes."""
    # Both hold microbatches, by the earlier of the two stages that the transfer joins.
    activations = {action.stage: action.microbatch for action in passes if isinstance(action, actions.Forward)}
    gradients = {action.stage - 1: action.microbatch for action in passes if isinstance(action, actions.Backward)}
    for stage in sorted(activations.keys() | gradients.keys()):
        if 0 <= stage < grid.stages - 1:
            yield actions.Transfer(stage, forward=activations.get(stage), backward=gradients.get(stage))


def _before_wave(wave: int, encoders: list[EncoderWork], gradients: list[EncoderWave]) -> Iterator[Action]:
    """The encoders' actions before the LLM starts on `wave`.

    Exchanges come before the work that they release, so that encoders on different ranks work side by side.
    """
    running_ahead = [encoder for encoder in encoders if encoder.runs_ahead]
    colocated = [encoder for encoder in encoders if not encoder.runs_ahead]
    yield from _exchanges(running_ahead, wave)
    yield from _encoder_backward(gradients)
    for encoder in colocated:
        yield from _encoder_forward(encoder, wave)
    yield from _exchanges(colocated, wave)
    for encoder in running_ahead:
        yield from _encoder_forward(encoder, wave + 1)
    for encoder in encoders:
        if encoder.prefetches and wave in encoder.waves:
            last_encoded = wave + 1 if encoder.runs_ahead else wave
            yield actions.Prefetch(encoder.name, last_encoded)


def _exchanges(encoders: list[EncoderWork], wave: int) -> list[Action]:
    return [actions.Exchange(encoder.name, wave) for encoder in encoders if wave in encoder.waves]


def _encoder_forward(encoder: EncoderWork, wave: int) -> Iterator[Action]:
    if wave in encoder.waves:
        yield actions.Encode(encoder.name, wave)
        yield actions.Project(encoder.name, wave)


def _encoder_backward(gradients: list[EncoderWave]) -> Iterator[Action]:
    """All gradients are sent before any is used, so that no exchange waits behind a backward pass."""
    for encoder, wave in gradients:
        yield actions.Return(encoder, wave)
    for encoder, wave in gradients:
        yield actions.EncoderBackward(encoder, wave)

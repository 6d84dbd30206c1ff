"""The one global order of a step's events.

A clock of ticks lays out 1F1B: of P stages, stage s runs microbatch m forward at tick 2m + s and backward at tick
2m + 2P - 1 - s. Encoders act between ticks, where a wave begins. The ticks only fix the order; nobody waits for them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from motley.recipe.schema import LLM
from motley.schedule import actions
from motley.schedule.actions import Action


@dataclass(frozen=True)
class Lane:
    """An encoder's work in one step."""

    encoder: str
    waves: frozenset[int]  # those in which it has items
    trains: bool  # it, or its projector
    leads: bool  # it has ranks of its own, which work a wave ahead of the LLM
    prefetches: bool


def order(microbatches: int, stages: int, wave_size: int, lanes: list[Lane], backward: bool) -> tuple[Action, ...]:
    events: list[Action] = []
    waves = -(-microbatches // wave_size)
    for lane in lanes:
        if lane.leads:
            events += _produce(lane, 0)

    returned = 0
    for tick in range(2 * (microbatches + stages - 1)):
        wave, offset = divmod(tick, 2 * wave_size)
        if offset == 0:
            ready = max((tick - 2 * stages + 2) // (2 * wave_size), 0)  # waves back through the first stage
            events += _between_waves(lanes, wave, range(returned, ready))
            returned = ready
        events += _pipeline(tick, microbatches, stages, backward)
    events += _between_waves(lanes, waves, range(returned, waves))

    if backward:
        events.append(actions.Finish(LLM, stages))
        events += [actions.Finish(lane.encoder, 1) for lane in lanes if lane.trains]
    return tuple(events)


def _pipeline(tick: int, microbatches: int, stages: int, backward: bool) -> Iterator[Action]:
    def running(delay: int) -> int | None:
        microbatch, odd = divmod(tick - delay, 2)
        return microbatch if not odd and 0 <= microbatch < microbatches else None

    forwards = [running(stage) for stage in range(stages)]
    backwards = [running(2 * stages - 1 - stage) if backward else None for stage in range(stages)]
    for stage in range(stages):
        if (microbatch := forwards[stage]) is not None:
            yield actions.Forward(stage, microbatch)
        if (microbatch := backwards[stage]) is not None:
            yield actions.Backward(stage, microbatch)
    for stage in range(stages - 1):
        if forwards[stage] is not None or backwards[stage + 1] is not None:
            yield actions.Transfer(stage, forwards[stage], backwards[stage + 1])


def _between_waves(lanes: list[Lane], wave: int, finished: range) -> Iterator[Action]:
    """Crossings come before the work that they release, so that encoders on different ranks work side by side."""
    leading, shared = [lane for lane in lanes if lane.leads], [lane for lane in lanes if not lane.leads]
    returns = [(lane.encoder, done) for lane in lanes if lane.trains for done in finished if done in lane.waves]
    yield from (actions.Exchange(lane.encoder, wave) for lane in leading if wave in lane.waves)
    yield from (actions.Return(*place) for place in returns)
    yield from (actions.EncoderBackward(*place) for place in returns)
    for lane in shared:
        yield from _produce(lane, wave)
    yield from (actions.Exchange(lane.encoder, wave) for lane in shared if wave in lane.waves)
    for lane in leading:
        yield from _produce(lane, wave + 1)
    for lane in lanes:
        if lane.prefetches and wave in lane.waves:
            yield actions.Prefetch(lane.encoder, wave + lane.leads)


def _produce(lane: Lane, wave: int) -> Iterator[Action]:
    if wave in lane.waves:
        yield actions.Encode(lane.encoder, wave)
        yield actions.Project(lane.encoder, wave)

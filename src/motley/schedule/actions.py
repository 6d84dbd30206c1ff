"""The actions of a step, and the ranks that take part in each.

An action is one event for all the ranks in its roles. A wave is a run of microbatches whose media are encoded and
exchanged together. With interleaving, `stage` is a virtual stage, and each pipeline rank holds several.
"""

from dataclasses import dataclass

from motley.recipe.schema import LLM
from motley.schedule.topology import Topology

Role = tuple[str, int]  # a module and one of its stages; an encoder has only stage 0


@dataclass(frozen=True)
class WaveAction:
    """An encoder's work on one wave."""

    encoder: str
    wave: int

    def roles(self) -> set[Role]:
        return {(self.encoder, 0)}


class Encode(WaveAction):
    """Run the encoder on this replica's items, unless prefetch already has."""


class Project(WaveAction):
    """Run the projector on the encoded items."""


class Prefetch(WaveAction):
    """Encode the waves that follow this one, in later steps too, until the prefetch queue is full."""


class EncoderBackward(WaveAction):
    """Run the projector's backward pass on the returned gradients, and the encoder's if it trains."""


class ExchangeAction(WaveAction):
    """An all-to-all between an encoder's ranks and those of the LLM's first stage."""

    def roles(self) -> set[Role]:
        return {(self.encoder, 0), (LLM, 0)}


class Exchange(ExchangeAction):
    """Send a wave's features to the LLM's first stage."""


class Return(ExchangeAction):
    """Send the gradients of a wave's features back to the encoder."""


@dataclass(frozen=True)
class StageAction:
    """A pass of one microbatch through one stage of the LLM."""

    stage: int
    microbatch: int

    def roles(self) -> set[Role]:
        return {(LLM, self.stage)}


class Forward(StageAction):
    """A forward pass. On the last stage it includes the loss."""


class Backward(StageAction):
    """A backward pass."""


@dataclass(frozen=True)
class Transfer:
    """A send and receive between `stage` and the next one, in one direction or in both at once."""

    stage: int
    forward: int | None  # the microbatch whose activations go to the next stage
    backward: int | None  # the microbatch whose gradients come back from it

    def roles(self) -> set[Role]:
        return {(LLM, self.stage), (LLM, self.stage + 1)}


@dataclass(frozen=True)
class Finish:
    """All-reduce those gradients of a module that the backward passes have left partial."""

    module: str
    stages: int  # that take part: the first `pp`, which lie one on each pipeline rank

    def roles(self) -> set[Role]:
        return {(self.module, stage) for stage in range(self.stages)}


Action = WaveAction | StageAction | Transfer | Finish


def project(events: tuple[Action, ...], topology: Topology, rank: int) -> tuple[Action, ...]:
    """One rank's actions: the global order, less the events that the rank has no part in."""
    roles: set[Role] = set()
    for module, grid in topology.grids().items():
        coord = grid.coord(rank)
        if coord is not None:
            roles.update((module, stage) for stage in grid.stages_of(coord))
    return tuple(event for event in events if event.roles() & roles)

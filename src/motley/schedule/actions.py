"""What can happen in a step, and who takes part. An action is one event for every rank in its roles."""

from dataclasses import dataclass

from motley.recipe.schema import LLM
from motley.schedule.topology import Topology

Role = tuple[str, int]  # a module and one of its stages


@dataclass(frozen=True)
class WaveAction:
    encoder: str
    wave: int

    def roles(self) -> set[Role]:
        return {(self.encoder, 0)}


class Encode(WaveAction):
    """Run the encoder on this replica's items, unless prefetch already has."""


class Project(WaveAction):
    """Run the projector on the encoded items."""


class Prefetch(WaveAction):
    """Encode what follows this wave, in later steps too, until the queue is full."""


class EncoderBackward(WaveAction):
    """Take the returned gradients through the projector, and through the encoder if it trains."""


class ExchangeAction(WaveAction):
    def roles(self) -> set[Role]:
        return {(self.encoder, 0), (LLM, 0)}


class Exchange(ExchangeAction):
    """Features go to the LLM's first stage."""


class Return(ExchangeAction):
    """Their gradients go back."""


@dataclass(frozen=True)
class StageAction:
    stage: int
    microbatch: int

    def roles(self) -> set[Role]:
        return {(LLM, self.stage)}


class Forward(StageAction):
    pass


class Backward(StageAction):
    pass


@dataclass(frozen=True)
class Transfer:
    """Between `stage` and the next: one microbatch's activations go on, and another's gradients come back."""

    stage: int
    forward: int | None
    backward: int | None

    def roles(self) -> set[Role]:
        return {(LLM, self.stage), (LLM, self.stage + 1)}


@dataclass(frozen=True)
class Finish:
    """Sum a module's gradients wherever the backward pass has left them partial."""

    module: str
    stages: int

    def roles(self) -> set[Role]:
        return {(self.module, stage) for stage in range(self.stages)}


Action = WaveAction | StageAction | Transfer | Finish


def ranks_of(action: Action, topology: Topology) -> set[int]:
    grids = topology.grids()
    return {rank for module, stage in action.roles() for rank in grids[module].stage(stage)}


def project(events: tuple[Action, ...], topology: Topology, rank: int) -> tuple[Action, ...]:
    """A rank's list: the global order, less the events that it has no part in."""
    seats = ((module, grid, grid.coord(rank)) for module, grid in topology.grids().items())
    roles = {(module, stage) for module, grid, coord in seats if coord for stage in grid.stages_of(coord)}
    return tuple(event for event in events if event.roles() & roles)

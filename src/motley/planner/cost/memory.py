"""The most memory that a rank needs in a step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from motley.planner.cost.costs import Costs, StageCost
from motley.planner.cost.loads import ONE, ROWS, TOKENS, Load
from motley.planner.cost.priced import Priced
from motley.planner.setup import Setup
from motley.recipe.schema import LLM

WORKSPACES = 2**27  # bytes, of cuBLAS and the like


@dataclass(frozen=True)
class Fill:
    """The fullest that a run's steps get."""

    microbatches: int
    pack: Load  # a full one
    longest: Load  # the same, or that of a longer sample
    waves: dict[str, Load]  # by encoder, on one of its replicas


class Need(NamedTuple):
    """Bytes of a module on one rank."""

    lasting: float  # also while another module is at work
    passing: float


def peaks(setup: Setup, modules: Mapping[str, Priced], costs: Costs, fill: Fill) -> np.ndarray:
    """Bytes, by rank."""
    topology = setup.topology
    lasting, passing = np.full(topology.world, float(WORKSPACES)), np.zeros(topology.world)
    needs = [(topology.llm.stage(at), _llm_need(modules[LLM], at, fill)) for at in range(topology.llm.pp)]
    for name, grid in topology.encoders.items():
        held = _waves_held(setup, name, fill) if costs.anatomy.towers[name].learns else 1
        needs.append((grid.ranks, _encoder_need(name, modules[name], fill, held, setup.prefetch[name])))
        rows = fill.waves[name] @ ROWS * grid.dp / len(topology.llm.stage(0))
        received = (held + 1) * rows * costs.anatomy.llm.width * costs.device.itemsize
        needs.append((topology.llm.stage(0), Need(received, 0)))
    for ranks, need in needs:
        own = as_index(ranks)
        lasting[own] += need.lasting
        passing[own] = np.maximum(passing[own], need.passing)
    return lasting + passing


def as_index(ranks: tuple[int, ...]) -> slice | np.ndarray:
    return slice(ranks[0], ranks[-1] + 1) if ranks[-1] - ranks[0] == len(ranks) - 1 else np.array(ranks)


def _gradients(module: Priced, stages: list[StageCost], passes: int, total: int) -> float:
    """Bytes after so many of the step's `total` backward passes."""
    trained, unreduced = (sum(getattr(stage.total, name) for stage in stages) for name in ("trained", "unreduced"))
    if module.split.sharded:
        return 4 * trained + 4 * unreduced * (passes > 0 and not module.reshards)
    if passes == 1 < total:  # experts and the head sum in fp32 from the start
        return trained * module.costs.device.itemsize + 2 * sum(stage.total.summed_early for stage in stages)
    return trained * (0, module.costs.device.itemsize, 4)[min(passes, 2)]


def _weights(module: Priced, stages: list[StageCost]) -> Need:
    """With FSDP: its gathered weights, the next layer's on their way, and a layer's gradients on theirs."""
    state, size = sum(stage.total.state for stage in stages), module.costs.device.itemsize
    whole = sum((stage.rest if module.reshards else stage.total).gathered for stage in stages)
    moving = max(
        3 * module.reshards * stage.largest.gathered + (4 + size) * max(stage.largest.unreduced, stage.rest.unreduced)
        for stage in stages
    )
    return Need(state + whole, moving)


def _llm_need(module: Priced, place: int, fill: Fill) -> Need:
    grid, count, size = module.grid, fill.microbatches, module.costs.device.itemsize
    stages = module.stages[place :: grid.pp]
    in_flight = min(count * grid.interleave, grid.stages - place)
    # Its stages take turns of `pp` microbatches, so the first has one more turn behind it than the others.
    turn, waiting = min(count, grid.pp), np.zeros_like(ONE)
    for number, stage in enumerate(stages):
        waiting = waiting + stage.total.kept * min(turn, max(in_flight - number * turn, 0))
    activations = waiting @ fill.pack + max(stage.total.kept @ (fill.longest - fill.pack) for stage in stages)
    activations += 4 * size * module.costs.anatomy.llm.width * (fill.longest @ TOKENS) / grid.slices * (grid.pp > 1)

    layer = max((stage.passing @ fill.longest).max() for stage in stages)
    logits = fill.longest @ ROWS / grid.cp * stages[-1].vocabulary
    logits /= max(math.ceil(logits / module.costs.chunk_logits), 1)
    head = stages[-1].head @ fill.longest
    loss = head + logits * (size if module.costs.anatomy.llm.own else 14)
    weights = _weights(module, stages)
    before, after = (_gradients(module, stages, passes, count) for passes in (count - 1, count))
    own = min(stage.total.kept @ fill.longest for stage in stages)
    if not module.split.sharded and count == 1 and module.costs.anatomy.llm.spec.train == "full":
        first_gradient = size * stages[-1].vocabulary * module.costs.anatomy.llm.width  # the head's comes at once
        loss, head = loss + first_gradient, head + first_gradient
    in_last_layer = own + layer + head * (stages[0] is stages[-1])
    at_the_end = after - before + max(layer, stages[0].closing)
    passing = max(own + loss, in_last_layer, at_the_end)
    return Need(weights.lasting + before + activations - own, weights.passing + passing)


def _waves_held(setup: Setup, encoder: str, fill: Fill) -> int:
    """Between being encoded and getting their gradients back."""
    grid = setup.topology.llm
    behind = min(grid.interleave, 2) * grid.pp - 1
    most = -(-behind // setup.wave) + 1 + setup.topology.has_own_ranks(encoder)
    return min(most, -(-fill.microbatches // setup.wave))


def _encoder_need(name: str, module: Priced, fill: Fill, held: int, prefetch: int) -> Need:
    (stage,), wave, tower = module.stages, fill.waves[name], module.costs.anatomy.towers[name]
    projector, trains = module.costs.projector(name, module.grid.tp), tower.body.spec.trains
    features = module.costs.device.itemsize * tower.tower.encoder.width * (wave @ TOKENS)
    kept = held * (projector.kept + trains * stage.total.kept) @ wave + prefetch * features
    weights, layer = _weights(module, [stage]), (stage.passing @ wave).max()
    return Need(weights.lasting + projector.state + _gradients(module, [stage], 2, 2) + kept, weights.passing + layer)

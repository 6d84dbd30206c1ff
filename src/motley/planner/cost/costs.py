"""What a pipeline stage or an encoder costs one of its ranks: time, communication and memory."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from motley.kernels.loss import chunk_logits
from motley.models.blocks import MlpShape, MoeShape
from motley.planner.cost import comm as comm
from motley.planner.cost.anatomy import Anatomy, Blocks, Body, Unit
from motley.planner.cost.blocks import HOST_SECONDS, IDLE_ROWS, Device, block_effort
from motley.planner.cost.links import GATHER, SCATTER, SILENCE, SUM, Traffic, message
from motley.planner.cost.loads import LOGIT_CHUNKS, NOTHING, ONE, ROWS, TOKENS, Form
from motley.recipe.schema import LLM
from motley.schedule.topology import Grid

SUMMING_BYTES = {False: 9, True: 2}  # for each weight; an expert's matmul hides most of them
UPDATE_BYTES = 29  # for each weight: its gradient twice, its value and both moments each way


class Cost(NamedTuple):
    """All of it adds up over layers."""

    forward: Form = NOTHING  # seconds on the device
    backward: Form = NOTHING
    launching: float = 0.0  # the host's seconds for a forward pass
    summing: float = 0.0  # seconds for a later pack's gradients to join the earlier ones'
    onward: Traffic = SILENCE  # which the forward pass waits for
    back: Traffic = SILENCE
    gather: Traffic = SILENCE  # FSDP's: this and the next two run beside the passes
    reduce: Traffic = SILENCE
    between_copies: Traffic = SILENCE
    finish: Traffic = SILENCE
    kept: Form = NOTHING  # bytes, from a forward pass until its backward pass
    state: float = 0.0  # bytes of weights and moments
    trained: float = 0.0  # elements that this rank updates
    summed_early: float = 0.0  # of those, the ones whose matmuls add to their gradients' sums
    gathered: float = 0.0  # bytes, with FSDP
    unreduced: float = 0.0  # elements of gradients, with FSDP

    def plus(self, other: "Cost", times: int = 1) -> "Cost":
        pairs: Iterable[tuple[Any, Any]] = zip(self, other, strict=True)
        return Cost(*(mine + times * theirs for mine, theirs in pairs))


class Split(NamedTuple):
    """As much of a module's settings as a layer's cost depends on."""

    grid: Grid  # without its ranks
    sharded: bool
    expert_shards: int
    recompute: bool


@dataclass(frozen=True, eq=False)
class StageCost:
    layers: Cost
    rest: Cost  # embedding, head and loss; or an encoder's stem
    count: int  # of layers
    largest: Cost  # the layer with the most weights
    passing: np.ndarray  # [kinds of layer, counts]: bytes that the backward pass needs for a while
    closing: float  # bytes of the embedding's gradient, at the end of it
    head: Form  # bytes that the loss needs, beside its logits
    vocabulary: int  # this rank's part, if it has the head

    @cached_property
    def total(self) -> Cost:
        return self.layers.plus(self.rest)


class Costs:
    def __init__(self, anatomy: Anatomy, device: Device) -> None:
        self.anatomy, self.device, self.blueprint = anatomy, device, anatomy.assembly.llm
        trains = anatomy.llm.spec.train == "full"
        self.chunk_logits = chunk_logits(device.hardware.device, trains) if anatomy.llm.own else math.inf
        self._stage, self._layer, self._kinds = cache(self._stage_cost), cache(self._layer_cost), cache(self._kinds_in)
        self._rest, self.projector = cache(self._rest_cost), cache(self._projector_cost)

    def split(self, module: str, grid: Grid, recompute: bool) -> Split:
        experts = module == LLM and self.blueprint.experts() > 0
        sharded = grid.uses_fsdp(self.anatomy.body(module).spec.trains, experts)
        expert_shards = grid.expert_shards if experts else 1
        reshard = grid.reshard and max(grid.shards, expert_shards) > 1
        bare = replace(grid, ranks=(), dp=grid.dp // grid.replicate, replicate=1, pp=1, interleave=1, reshard=reshard)
        return Split(bare, sharded, expert_shards, recompute)

    def stage(self, module: str, split: Split, layers: range | None = None) -> StageCost:
        return self._stage(module, split, *self._kinds(module, layers))

    def _kinds_in(self, module: str, layers: range | None) -> tuple[tuple[tuple[int, int], ...], bool, bool]:
        """The first layer of each kind and how many there are; and whether it is the first stage, and the last."""
        every = self.anatomy.body(module).layers
        layers = range(len(every)) if layers is None else layers
        kinds = Counter(every.index(every[number]) for number in layers)
        return tuple(sorted(kinds.items())), layers.start == 0, layers.stop == len(every)

    def _stage_cost(
        self, module: str, split: Split, kinds: tuple[tuple[int, int], ...], first: bool, last: bool
    ) -> StageCost:
        layers, each = Cost(), [self._layer(module, split, number) for number, _ in kinds]
        for (cost, _), (_, times) in zip(each, kinds, strict=True):
            layers = layers.plus(cost, times)
        largest = max((cost for cost, _ in each), key=lambda cost: cost.gathered + cost.trained, default=Cost())
        passing = np.stack([NOTHING, *(form for _, form in each)])
        rest, closing, head, vocabulary = self._rest(module, split, first, last)
        return StageCost(layers, rest, sum(times for _, times in kinds), largest, passing, closing, head, vocabulary)

    def _layer_cost(self, module: str, split: Split, number: int) -> tuple[Cost, Form]:
        """With the bytes that its backward pass needs for a while."""
        body, grid = self.anatomy.body(module), split.grid
        blocks, (own, experts) = body.layers[number], body.layer(number, grid)
        routes = sum(block.router.experts + 1 for block in blocks if isinstance(block, MoeShape))
        compiled = self.device.compiled and (body.own or module != LLM) and not (routes and split.sharded)
        device = replace(self.device, compiled=compiled, fp8=body.spec.fp8)
        efforts = [block_effort(block, body.width, grid, device, body.spec.train, module == LLM) for block in blocks]
        talks = self._talks(module, body, blocks, grid)
        adapters = device.moving(device.itemsize * own.adapted * TOKENS / grid.slices)
        forward = sum(effort.forward for effort in efforts) + 2 * adapters
        cost = Cost(
            forward=forward,
            backward=sum(effort.backward for effort in efforts) + 4 * adapters,
            launching=len(blocks) * HOST_SECONDS[compiled] * (1 + bool(own.adapted) + 2 * device.fp8),
            onward=sum((one.forward for one in talks), SILENCE),
            back=sum((one.backward for one in talks), SILENCE),
            finish=message(SUM, "stage", 8 * routes * ONE, NOTHING),
            kept=sum((effort.kept for effort in efforts), NOTHING),
        )
        if device.fp8 and not split.sharded:
            cost = cost._replace(state=2 * sum(own.held(grid.tp, 1, 1)[:2]))
        passing = np.max([effort.passing for effort in efforts], axis=0)
        if split.recompute:
            passing = passing + cost.kept
            cost = cost._replace(
                backward=cost.backward + forward - body.ends_in_a_matmul * efforts[-1].last_matmul,
                back=cost.back + cost.onward - body.ends_in_a_matmul * talks[-1].closing,
                kept=device.itemsize * body.width * TOKENS / (grid.slices if module == LLM else 1),
            )
        return cost.plus(self._weights(own, split)).plus(self._weights(experts, split)), passing

    def _talks(self, module: str, body: Body, blocks: Blocks, grid: Grid) -> list[comm.Comm]:
        if module != LLM:
            return [comm.encoder_comm(body.width, self.device.itemsize)] * len(blocks)
        balanced = bool(body.spec.balance_loss)
        return [comm.decoder_comm(block, body.width, grid, self.device.itemsize, balanced) for block in blocks]

    def _weights(self, unit: Unit, split: Split) -> Cost:
        grid, size, kind = split.grid, self.device.itemsize, "expert " * unit.experts
        shards = (split.expert_shards if unit.experts else grid.shards) if split.sharded else 1
        held = unit.held(grid.tp, grid.ep, shards)
        summing = self.device.moving(SUMMING_BYTES[unit.experts and not split.sharded] * held.trained * ONE) @ ONE
        finish = message(SUM, "tp", 4 * held.uncut / shards * ONE, NOTHING)
        if not split.sharded:
            state = held.trained * (12 + size % 4) + held.frozen * size
            early = held.trained * unit.experts
            return Cost(summing=summing, finish=finish, state=state, trained=held.trained, summed_early=early)
        trains, piece = bool(held.trained) * ONE, size * (held.trained_shard + held.frozen_shard)
        return Cost(
            summing=summing,
            gather=message(GATHER, f"{kind}shard", piece * ONE) * bool(unit.pieces),
            reduce=message(SCATTER, f"{kind}shard", 4 * shards * held.trained_shard * ONE, trains),
            between_copies=message(SUM, f"{kind}copies", 4 * held.trained_shard * ONE, trains),
            finish=finish,
            state=12 * held.trained_shard + size * held.frozen_shard,
            trained=held.trained_shard,
            gathered=size * (held.trained + held.frozen),
            unreduced=held.trained,
        )

    def _rest_cost(self, module: str, split: Split, first: bool, last: bool) -> tuple[Cost, float, Form, int]:
        """A `StageCost`'s `rest`, `closing`, `head` and `vocabulary`."""
        body, grid, device = self.anatomy.body(module), split.grid, self.device
        unit = body.rest(range(0 if first else 1, len(body.layers) - (not last)), grid)
        cost, full = self._weights(unit, split), body.spec.train == "full"
        if module != LLM:
            stem = device.matmul(body.stem_work * TOKENS) + device.moving(40 * body.width * TOKENS)
            return cost.plus(Cost(stem, full * stem, HOST_SECONDS[False])), 0.0, NOTHING, 0

        size, width, tied = device.itemsize, body.width, self.blueprint.tied()
        table, closing, head = self.blueprint.vocabulary * width / grid.tp, 0.0, NOTHING
        gather, scatter = comm.sequence_comm(width, grid, size)
        if first:
            wide = body.own and full and not tied and not split.sharded  # then the table is fp32 alone
            stored = 4 if wide else size
            closing = full * table * stored
            gather_rows, scatter_rows = comm.sequence_comm(width, grid, stored)
            looking = device.moving(16 * width * TOKENS / grid.cp)
            backward = looking + device.moving(closing * ONE)
            cost = cost.plus(Cost(looking, backward, HOST_SECONDS[False], onward=scatter_rows, back=full * gather_rows))
            cost = cost._replace(state=cost.state - wide * (size % 4) * table)
        if last:
            rows = ROWS / grid.cp
            loss = (2 + full) * device.matmul(table * (rows + IDLE_ROWS * LOGIT_CHUNKS))
            loss = loss + device.moving((size if body.own else 40) * table / width * rows + 10 * width * rows)
            apart = full * (split.sharded or not body.own)  # its gradient does not join a sum at once
            joining = full * 8 * table * (LOGIT_CHUNKS - ONE)  # each later chunk's gradient
            scaling = device.moving(20 * width * rows + apart * 2 * size * table * ONE + joining)
            combining = message(GATHER, "tp", 8 * rows, LOGIT_CHUNKS)
            cost = cost.plus(Cost(loss, scaling, 2 * HOST_SECONDS[False], onward=gather + combining, back=scatter))
            head = apart * size * table * ONE + 8 * width * rows
            cost = cost._replace(summed_early=full * table)
            if body.own and grid.tp == 1 and isinstance(block := body.layers[-1][-1], MlpShape):
                cost = cost.plus(self._spared(block, split))
        if tied and full and first != last:
            embedding = unit.only("embed").held(grid.tp, 1, 1).trained / (grid.shards if split.sharded else 1)
            cost = cost._replace(finish=cost.finish + message(SUM, "ends", 4 * embedding * ONE))
        return cost, closing, head, last * -(-self.blueprint.vocabulary // grid.tp)

    def _spared(self, block: MlpShape, split: Split) -> Cost:
        """Less than nothing: the last MLP runs on supervised rows alone."""
        body = self.anatomy.llm
        device = replace(self.device, fp8=body.spec.fp8)
        effort = block_effort(block, body.width, split.grid, device, body.spec.train, True)
        again = split.recompute * (effort.forward - effort.last_matmul)
        forms = effort.forward, effort.backward + again, effort.kept * (not split.recompute)
        forward, backward, kept = ((form @ TOKENS) * (ROWS - TOKENS) for form in forms)
        return Cost(forward, backward, kept=kept)

    def _projector_cost(self, encoder: str, tp: int) -> Cost:
        """Each of the encoder's ranks has all of it, and projects a share of the rows."""
        tower = self.anatomy.towers[encoder]
        held, device = tower.projector.held(1, 1, 1), self.device
        values = sum(sum(piece.shape) for piece in tower.projector.pieces if len(piece.shape) > 1) * ROWS / tp
        forward = device.matmul((held.trained + held.frozen) * ROWS / tp) + device.moving(3 * device.itemsize * values)
        return Cost(
            forward=forward,
            backward=2 * forward,
            launching=HOST_SECONDS[False],
            finish=message(SUM, "stage", 4 * held.trained * ONE, bool(held.trained) * ONE),
            kept=tower.learns * device.itemsize * values,
            state=held.trained * (16 + device.itemsize % 4) + held.frozen * device.itemsize,
            trained=held.trained,
        )

    def update_seconds(self, trained: float) -> float:
        return float(self.device.moving(UPDATE_BYTES * trained * ONE) @ ONE)

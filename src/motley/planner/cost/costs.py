"""What a pipeline stage or an encoder costs one of its ranks: time, collectives and memory.

Nothing here depends on the interconnect or on the data, so that a search can reuse these costs between setups.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from motley.kernels.loss import chunk_logits
from motley.models.blocks.shape import BlockShape
from motley.models.blueprint import Role
from motley.models.weight_formats import Fp8Format
from motley.planner.cost.anatomy import Anatomy, Unit
from motley.planner.cost.blocks import HOST_SECONDS, IDLE_ROWS, Device, block_cost
from motley.planner.cost.comm import sequence_comm
from motley.planner.cost.layers import layer_cost
from motley.planner.cost.links import GATHER, SILENCE, SUM, message
from motley.planner.cost.loads import LOGIT_CHUNKS, NOTHING, ONE, ROWS, TOKENS, Form
from motley.planner.cost.terms import FP32, Cost, LayerCost, LayerSettings, optimizer_bytes
from motley.planner.cost.weights import weights_cost
from motley.recipe.schema import LLM, Recompute
from motley.schedule.topology import Grid

UPDATE_BYTES = 29  # moved for each trained weight: its gradient twice, and its value and both moments each way
EAGER_LAUNCH_SECONDS = HOST_SECONDS[False]


class StageContents(NamedTuple):
    """What a stage holds. Stages with the same contents cost the same."""

    layers: tuple[tuple[int, int], ...]  # for each kind of layer: the model's first layer of that kind, and how many
    first: bool  # it has the embedding
    last: bool  # it has the LM head


class OuterCost(NamedTuple):
    """The cost of what a stage has outside its layers: embedding, LM head and loss; or an encoder's stem."""

    cost: Cost
    tail: Cost = Cost()  # of that, FSDP's terms for what follows the last layer, which it moves beside the layers
    embedding_gradient: float = 0.0  # bytes, at the end of a backward pass
    head_transient: Form = NOTHING  # bytes that the loss needs beside its logits
    vocabulary: int = 0  # this rank's part of it, if the stage has the head


@dataclass(frozen=True, eq=False)
class StageCost:
    layers: Cost  # of all of them
    layer_count: int
    largest_layer: Cost  # the one with the most weights
    layer_transients: np.ndarray  # [kinds of layer, counts]
    outer: OuterCost

    @cached_property
    def total(self) -> Cost:
        return self.layers.plus(self.outer.cost)


class CostModel:
    """The costs of a model's stages on one kind of device."""

    def __init__(self, anatomy: Anatomy, device: Device) -> None:
        self.anatomy = anatomy
        self.device = device
        self.blueprint = anatomy.assembly.llm
        self.row_bytes = anatomy.llm.width * device.itemsize  # of one token's hidden state in the LLM
        self.logits_per_chunk = math.inf  # transformers makes all logits at once
        if anatomy.llm.is_native:
            self.logits_per_chunk = chunk_logits(device.hardware.device, anatomy.llm.spec.train == "full")
        # A search asks for the same few costs thousands of times.
        self.projector = cache(self._projector_cost)
        self._contents = cache(self._stage_contents)
        self._stage = cache(self._stage_cost)
        self._layer = cache(self._layer_cost)
        self._outer = cache(self._outer_cost)

    def layer_settings(self, module: str, grid: Grid, recompute: Recompute, offload: bool) -> LayerSettings:
        has_experts = module == LLM and self.blueprint.experts() > 0
        fsdp = grid.uses_fsdp(self.anatomy.body(module).spec.trains, has_experts)
        expert_shards = grid.expert_shards if has_experts else 1
        reshard = grid.reshard and max(grid.shards, expert_shards) > 1
        one_copy = replace(
            grid, ranks=(), dp=grid.dp // grid.replicate, replicate=1, pp=1, interleave=1, reshard=reshard
        )
        return LayerSettings(one_copy, fsdp, expert_shards, recompute, offload)

    def stage(self, module: str, settings: LayerSettings, layers: range | None) -> StageCost:
        """The cost of a stage with these layers. None stands for the whole module."""
        return self._stage(module, settings, self._contents(module, layers))

    def update_seconds(self, trained: float) -> float:
        """AdamW's time for so many weights. Muon's iterations are not counted."""
        return self.device.seconds_to_move(UPDATE_BYTES * trained)

    def _stage_contents(self, module: str, layers: range | None) -> StageContents:
        all_layers = self.anatomy.body(module).layers
        if layers is None:
            layers = range(len(all_layers))
        kinds = Counter(all_layers.index(all_layers[layer]) for layer in layers)
        return StageContents(tuple(sorted(kinds.items())), first=layers.start == 0, last=layers.stop == len(all_layers))

    def _stage_cost(self, module: str, settings: LayerSettings, contents: StageContents) -> StageCost:
        total = Cost()
        costs = []
        transients = [NOTHING]
        for layer, count in contents.layers:
            cost, transient = self._layer(module, settings, layer)
            total = total.plus(cost, times=count)
            costs.append(cost)
            transients.append(transient)
        return StageCost(
            layers=total,
            layer_count=sum(count for _, count in contents.layers),
            largest_layer=max(costs, key=lambda cost: cost.unsharded_weights + cost.trained, default=Cost()),
            layer_transients=np.stack(transients),
            outer=self._outer(module, settings, contents.first, contents.last),
        )

    def _layer_cost(self, module: str, settings: LayerSettings, layer: int) -> LayerCost:
        return layer_cost(self.anatomy.body(module), layer, settings, self.device)

    def _outer_cost(self, module: str, settings: LayerSettings, first: bool, last: bool) -> OuterCost:
        body = self.anatomy.body(module)
        grid = settings.grid
        trains_all = body.spec.train == "full"
        start = 0 if first else 1
        stop = len(body.layers) if last else len(body.layers) - 1
        unit = body.rest(range(start, stop), grid)
        tail_unit = self._tail(unit, first) if module == LLM and body.is_native and last else Unit(())
        tail = weights_cost(tail_unit, settings, self.device, in_a_layer=False)
        cost = weights_cost(unit.without(tail_unit), settings, self.device, in_a_layer=False).plus(tail)

        if module != LLM:
            stem = self.device.matmul(body.stem_work * TOKENS) + self.device.moving(40 * body.width * TOKENS)
            backward = stem if trains_all else NOTHING
            return OuterCost(cost.plus(Cost(forward=stem, backward=backward, launch=EAGER_LAUNCH_SECONDS)))

        if self.blueprint.tied() and trains_all and first != last:  # the two ends of the pipeline sum its gradient
            embedding = unit.only(Role.EMBEDDING).held(grid.tp, 1, 1).trained / (grid.shards if settings.fsdp else 1)
            cost = cost.plus(Cost(finish_traffic=message(SUM, "ends", FP32 * embedding * ONE)))
        outer = OuterCost(cost, tail)
        if first:
            outer = self._with_embedding(outer, settings)
        if last:
            outer = self._with_head(outer, settings)
        return outer

    @staticmethod
    def _tail(unit: Unit, first: bool) -> Unit:
        """As `Decoder.after_blocks`: all but an embedding that this stage looks up."""
        return unit.without(unit.only(Role.EMBEDDING)) if first else unit

    def _table_size(self, grid: Grid) -> float:
        """The weights of the embedding, or of the LM head, on one tensor rank."""
        return self.blueprint.vocabulary * self.anatomy.llm.width / grid.tp

    def _with_embedding(self, outer: OuterCost, settings: LayerSettings) -> OuterCost:
        llm = self.anatomy.llm
        grid = settings.grid
        table = self._table_size(grid)
        trains_all = llm.spec.train == "full"
        # Such a table has no copy in the compute dtype: rows are looked up in its master weights.
        fp32_only = llm.is_native and trains_all and not self.blueprint.tied() and not settings.fsdp
        itemsize = FP32 if fp32_only else self.device.itemsize

        gradient_bytes = table * itemsize if trains_all else 0.0
        all_gather, reduce_scatter = sequence_comm(llm.width, grid, itemsize)
        lookup = self.device.moving(16 * llm.width * TOKENS / grid.cp)
        embedding = Cost(
            forward=lookup,
            backward=lookup + self.device.moving(gradient_bytes * ONE),
            launch=EAGER_LAUNCH_SECONDS,
            forward_traffic=reduce_scatter,
            backward_traffic=all_gather if trains_all else SILENCE,
            state=-self.device.compute_copy_bytes * table if fp32_only else 0.0,
        )
        return outer._replace(cost=outer.cost.plus(embedding), embedding_gradient=gradient_bytes)

    def _with_head(self, outer: OuterCost, settings: LayerSettings) -> OuterCost:
        """The fused loss runs the head's matmuls of both passes in the forward pass, a chunk of logits at a time."""
        llm = self.anatomy.llm
        grid = settings.grid
        device = self.device
        table = self._table_size(grid)
        trains_all = llm.spec.train == "full"
        rows = ROWS / grid.cp

        matmuls = 3 if trains_all else 2
        bytes_per_logit = device.itemsize if llm.is_native else 40
        forward = matmuls * device.matmul(table * (rows + IDLE_ROWS * LOGIT_CHUNKS))
        forward = forward + device.moving(bytes_per_logit * table / llm.width * rows + 10 * llm.width * rows)

        # Bytes of the head's gradient, where that is a tensor of its own before it is accumulated.
        separate_gradient = NOTHING
        if trains_all and not llm.is_native:
            separate_gradient = device.itemsize * table * ONE
        later_chunks = 8 * table * (LOGIT_CHUNKS - ONE) if trains_all else NOTHING  # each adds to the fp32 gradient
        backward = device.moving(20 * llm.width * rows + 2 * separate_gradient + later_chunks)

        all_gather, reduce_scatter = sequence_comm(llm.width, grid, device.itemsize)
        softmax_statistics = message(GATHER, "tp", 2 * FP32 * rows, calls=LOGIT_CHUNKS)
        head = Cost(
            forward=forward,
            backward=backward,
            launch=2 * EAGER_LAUNCH_SECONDS,
            forward_traffic=all_gather + softmax_statistics,
            backward_traffic=reduce_scatter,
            fused_accumulation=table if trains_all else 0.0,
        )
        cost = outer.cost.plus(head)
        last_block = llm.layers[-1][-1]
        if llm.is_native and grid.tp == 1 and last_block.row_wise:
            cost = cost.plus(self._last_mlp_saving(last_block, settings))
        return outer._replace(
            cost=cost,
            head_transient=separate_gradient + 8 * llm.width * rows,
            vocabulary=-(-self.blueprint.vocabulary // grid.tp),
        )

    def _last_mlp_saving(self, block: BlockShape, settings: LayerSettings) -> Cost:
        """A negative cost: the last layer's MLP runs on the supervised rows alone."""
        llm = self.anatomy.llm
        device = replace(self.device, fp8=llm.spec.weight_format is Fp8Format)
        mlp = block_cost(block, llm.width, settings.grid, device, llm.spec.train, True)

        def saved(cost: Form) -> Form:
            return (cost @ TOKENS) * (ROWS - TOKENS)

        if settings.recompute != "none":
            return Cost(forward=saved(mlp.forward), backward=saved(mlp.backward + (mlp.forward - mlp.last_matmul)))
        return Cost(forward=saved(mlp.forward), backward=saved(mlp.backward), activations=saved(mlp.saved))

    def _projector_cost(self, encoder: str, tp: int) -> Cost:
        """Each of the encoder's ranks has the whole projector, and projects a share of the rows."""
        tower = self.anatomy.towers[encoder]
        device = self.device
        weights = tower.projector.held(1, 1, 1)
        matrices = [piece for piece in tower.projector.pieces if len(piece.shape) > 1]
        values = sum(sum(matrix.shape) for matrix in matrices) * ROWS / tp  # the matmuls' inputs and outputs
        matmuls = device.matmul((weights.trained + weights.frozen) * ROWS / tp)
        forward = matmuls + device.moving(3 * device.itemsize * values)
        gradients_and_copy = (FP32 + device.compute_copy_bytes) * weights.trained
        trained_bytes = optimizer_bytes(weights.trained, weights.muon) + gradients_and_copy
        return Cost(
            forward=forward,
            backward=2 * forward,
            launch=EAGER_LAUNCH_SECONDS,
            finish_traffic=message(SUM, "stage", FP32 * weights.trained * ONE, ONE if weights.trained else NOTHING),
            activations=device.itemsize * values if tower.learns else NOTHING,
            state=trained_bytes + weights.frozen * device.itemsize,
            trained=weights.trained,
        )

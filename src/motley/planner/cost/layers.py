"""What one layer costs a rank: its blocks with their collectives, what recomputation trades, and its weights."""

from dataclasses import replace

import numpy as np

from motley.models.blocks.shape import BlockShape
from motley.models.blocks.splits import ExpertSplit
from motley.models.blueprint import Role
from motley.models.weight_formats import Fp8Format
from motley.planner.cost.anatomy import Body, Held, Unit
from motley.planner.cost.blocks import HOST_SECONDS, Device, block_cost
from motley.planner.cost.comm import decoder_comm, encoder_comm, kept_exchange_values
from motley.planner.cost.experts import exchanging_block_cost
from motley.planner.cost.links import BYTES, CALLS, GATHER, SCATTER, SILENCE, SUM, Traffic, message, only
from motley.planner.cost.loads import NOTHING, ONE, TOKENS, Form
from motley.planner.cost.terms import NF4, Cost, LayerCost, LayerSettings
from motley.planner.cost.weights import weights_cost
from motley.recipe.schema import LLM

OVERLAP_SECONDS = 4e-5  # that a matmul loses to each of tensor parallelism's collectives beside it
FP8_ROUNDING_BYTES = 6  # moved for each weight: it is read for its range, and then written twice


def layer_cost(body: Body, layer: int, settings: LayerSettings, device: Device) -> LayerCost:
    grid = settings.grid
    blocks = body.layers[layer]
    dense_weights, expert_weights = body.layer(layer, grid)
    runs_eagerly = body.spec.module == LLM and not body.is_native
    device = replace(device, compiled=device.compiled and not runs_eagerly, fp8=body.spec.weight_format is Fp8Format)

    # As in `engine/model/compiling.py`, a layer whose rows travel to their experts is taken block by block.
    exchanges = [grid.ep > 1 and isinstance(block.split(), ExpertSplit) for block in blocks]
    if any(exchanges):
        parts = [
            exchanging_block_cost(block, body, settings, device)
            if is_exchange
            else _run_cost([block], body, settings, device)
            for block, is_exchange in zip(blocks, exchanges, strict=True)
        ]
    else:
        parts = [_run_cost(list(blocks), body, settings, device)]

    adapted = dense_weights.adapted / 2  # their terms are added within the frozen matmuls, which halves the passes
    if expert_weights.only(Role.EXPERT_ADAPTER).pieces:
        adapted += sum(_adapted_in_experts(block, body.width) for block in blocks)
    lora_seconds = device.moving(device.itemsize * adapted * TOKENS / grid.slices)
    launches = 1 + bool(adapted) + 2 * device.fp8  # in units of a plain block's
    # Each router's tokens for each expert, and its balance loss, are summed over the stage once a step.
    router_values = sum(block.experts() + 1 for block in blocks if block.experts())
    cost = Cost(
        forward=2 * lora_seconds,
        backward=(4 if settings.recompute == "none" else 6) * lora_seconds,
        launch=len(blocks) * HOST_SECONDS[device.compiled] * launches,
        finish_traffic=message(SUM, "stage", 8 * router_values * ONE, calls=NOTHING),
    )
    cost = cost.plus(_derived_weights_cost(dense_weights.held(grid.tp, 1, 1), body, settings, device))
    for part in parts:
        cost = cost.plus(part.cost)
    transient = np.max([part.transient for part in parts], axis=0)
    units = (dense_weights, expert_weights)
    for unit in units:
        cost = cost.plus(weights_cost(unit, settings, device)).plus(_dequantizing_cost(unit, settings, device))
    transient = transient + device.itemsize * max(unit.largest_packed(grid.tp, grid.ep) for unit in units) * ONE
    if settings.offload:  # the copies are taken to hide behind the layers
        layer_input = device.itemsize * body.width * TOKENS / grid.slices
        cost = cost._replace(activations=cost.activations - layer_input)
        transient = transient + 2 * layer_input
    return LayerCost(cost, transient)


def _dequantizing_cost(unit: Unit, settings: LayerSettings, device: Device) -> Cost:
    packed = unit.held(settings.grid.tp, settings.grid.ep, 1).packed
    seconds = device.moving((NF4 + device.itemsize) * packed * ONE)
    return Cost(forward=seconds, backward=seconds if settings.recompute == "none" else 2 * seconds)


def _adapted_in_experts(block: BlockShape, width: int) -> int:
    """The inputs and outputs of all weights of the routed experts that one token goes to."""
    split, expert = block.split(), block.routed_expert()
    if not isinstance(split, ExpertSplit) or expert is None:
        return 0
    row = split.routed_width or width
    inner = expert.last_matmul_inputs()
    matrices = expert.work(row) // (row * inner)
    return split.top_k * matrices * (row + inner)


def _derived_weights_cost(weights: Held, body: Body, settings: LayerSettings, device: Device) -> Cost:
    """Of the forms in which weights meet their matmuls: joined into one, or in fp8."""
    is_saved = settings.recompute == "none"
    if not device.fp8:
        is_joined = device.compiled and body.spec.train != "lora"
        return Cost(activations=device.itemsize * weights.joined * ONE if is_joined and is_saved else NOTHING)
    count = weights.trained + weights.frozen
    if not (settings.fsdp and settings.grid.reshard):  # each is kept for the step, plain and transposed
        return Cost(state=2 * count)
    rounding = device.moving(FP8_ROUNDING_BYTES * count * ONE)
    return Cost(forward=rounding, activations=count * ONE) if is_saved else Cost(forward=rounding, backward=rounding)


def _run_cost(blocks: list[BlockShape], body: Body, settings: LayerSettings, device: Device) -> LayerCost:
    """Of blocks that are compiled and recomputed as one."""
    grid, spec = settings.grid, body.spec
    in_llm = spec.module == LLM
    costs = [block_cost(block, body.width, grid, device, spec.train, in_llm) for block in blocks]
    if in_llm:
        comms = [decoder_comm(block, body.width, grid, device.itemsize, bool(spec.balance_loss)) for block in blocks]
    else:
        comms = [encoder_comm(body.width, device.itemsize) for _ in blocks]

    forward = sum((block.forward for block in costs), NOTHING)
    backward = sum((block.backward for block in costs), NOTHING)
    forward_traffic = sum((comm.forward for comm in comms), SILENCE)
    backward_traffic = sum((comm.backward for comm in comms), SILENCE)
    activations = sum((block.saved for block in costs), NOTHING)
    transient = np.max([block.transient for block in costs], axis=0)
    matmuls = sum((block.matmuls for block in costs), NOTHING)

    if settings.recompute != "none":
        transient = transient + activations
        activations = device.itemsize * body.width * TOKENS / (grid.slices if in_llm else 1)
        again, traffic_again = forward, forward_traffic
        if body.ends_in_a_matmul:  # no gradient needs that matmul's result, so recomputation stops before it
            again = again - costs[-1].last_matmul
            traffic_again = traffic_again - comms[-1].closing
        if settings.recompute == "selective":
            again = again - sum(block.attention for block in costs)
            traffic_again = only(GATHER, traffic_again)
            kept = kept_exchange_values(blocks, body.width, grid, in_llm) + sum(block.attended for block in costs)
            activations = activations + device.itemsize * kept
        backward = backward + again
        backward_traffic = backward_traffic + traffic_again

    cost = Cost(
        forward, backward, forward_traffic=forward_traffic, backward_traffic=backward_traffic, activations=activations
    )
    if in_llm and device.compiled and not device.fp8 and spec.train != "lora" and grid.tp > 1:
        cost = _with_overlapped_tp(cost, matmuls / grid.tp, settings, device)
    return LayerCost(cost, transient)


def _with_overlapped_tp(cost: Cost, own_rows: Form, settings: LayerSettings, device: Device) -> Cost:
    """Tensor parallelism's collectives run beside the matmuls of a rank's `own_rows`, which take so many seconds."""

    def of_tp(traffic: Traffic) -> Traffic:
        return only("tp", traffic) - only(SUM, only("tp", traffic))

    def overhead(traffic: Traffic) -> Form:
        """The matmuls are cut in two, and a rank adds its own rows to what it receives."""
        calls = of_tp(traffic).sum(axis=(0, 1))[CALLS]
        scattered = only(SCATTER, of_tp(traffic)).sum(axis=(0, 1))[BYTES]
        return OVERLAP_SECONDS * calls + device.moving(4 * scattered / settings.grid.tp)

    return cost._replace(
        forward=cost.forward + overhead(cost.forward_traffic),
        backward=cost.backward + overhead(cost.backward_traffic),
        forward_traffic=cost.forward_traffic - of_tp(cost.forward_traffic),
        backward_traffic=cost.backward_traffic - of_tp(cost.backward_traffic),
        forward_overlapped=of_tp(cost.forward_traffic),
        backward_overlapped=of_tp(cost.backward_traffic),
        forward_cover=own_rows,
        backward_cover=own_rows if settings.recompute == "none" else 2 * own_rows,
    )

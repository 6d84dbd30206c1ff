"""What it costs a rank to hold some weights, and to gather them, and to sum and reduce their gradients."""

from motley.planner.cost.anatomy import Unit
from motley.planner.cost.blocks import Device
from motley.planner.cost.links import GATHER, SCATTER, SUM, message
from motley.planner.cost.loads import NOTHING, ONE
from motley.planner.cost.terms import FP32, NF4, Cost, LayerSettings, optimizer_bytes

# Bytes moved for each trained weight:
ACCUMULATION_BYTES = 9  # to add a microbatch's gradient to the earlier ones'
FUSED_ACCUMULATION_BYTES = 2  # where its matmul adds it, and hides most of that


def weights_cost(unit: Unit, settings: LayerSettings, device: Device, in_a_layer: bool = True) -> Cost:
    grid = settings.grid
    shards = 1
    if settings.fsdp:
        shards = settings.expert_shards if unit.experts else grid.shards
    weights = unit.held(grid.tp, grid.ep, shards)
    frozen_bytes = device.itemsize * weights.frozen + NF4 * weights.packed
    frozen_shard_bytes = device.itemsize * weights.frozen_shard + NF4 * weights.packed_shard

    fused = weights.fused if device.compiled and not device.fp8 else 0.0
    if unit.experts:
        fused = weights.trained
    accumulated_bytes = FUSED_ACCUMULATION_BYTES * fused + ACCUMULATION_BYTES * (weights.trained - fused)
    cost = Cost(
        accumulation=device.seconds_to_move(accumulated_bytes),
        finish_traffic=message(SUM, "tp", FP32 * weights.uncut / shards * ONE, calls=NOTHING),
    )
    if not settings.fsdp:
        copy_bytes = device.compute_copy_bytes * weights.trained
        return cost._replace(
            state=optimizer_bytes(weights.trained, weights.muon) + copy_bytes + frozen_bytes,
            trained=weights.trained,
            muon=weights.muon,
            fused_accumulation=fused,
        )

    shard_group, copies_group = ("expert shard", "expert copies") if unit.experts else ("shard", "copies")
    shard_bytes = device.itemsize * weights.trained_shard + frozen_shard_bytes
    reductions = ONE if weights.trained else NOTHING
    reduce_scatter = message(SCATTER, shard_group, FP32 * shards * weights.trained_shard * ONE, reductions)
    all_reduce = message(SUM, copies_group, FP32 * weights.trained_shard * ONE, reductions)
    unsharded_bytes = device.itemsize * weights.trained + frozen_bytes
    rounded_bytes = shard_bytes + FP32 * weights.trained_shard + frozen_shard_bytes
    if shards == 1:  # only what needs rounding has a second copy
        unsharded_bytes = device.compute_copy_bytes * weights.trained
        rounded_bytes = unsharded_bytes and unsharded_bytes + FP32 * weights.trained
    if shards == 1 and unit.experts and grid.ep > 1:  # they are rounded while the device waits for their rows
        rounded_bytes = 0
    cost = cost._replace(
        rounding=device.seconds_to_move(rounded_bytes),
        fsdp_gather=message(GATHER, shard_group, shard_bytes * ONE, ONE if unit.pieces else NOTHING),
        state=optimizer_bytes(weights.trained_shard, weights.muon_shard) + frozen_shard_bytes,
        unsharded_weights=unsharded_bytes,
        trained=weights.trained_shard,
        muon=weights.muon_shard,
    )
    if not (in_a_layer and grid.shard_gradients and shards > 1):
        return cost._replace(fsdp_last_reduce=reduce_scatter + all_reduce, summed_gradients=weights.trained)

    widened_bytes = (device.compute_copy_bytes + FP32) * (weights.trained - fused) if device.compute_copy_bytes else 0
    return cost._replace(
        backward=device.moving(widened_bytes * ONE),
        accumulation=device.seconds_to_move(3 * FP32 * weights.trained_shard),
        fsdp_reduce=reduce_scatter,
        fsdp_last_reduce=all_reduce,
        summed_gradients=weights.trained_shard,
        reduced_gradients=weights.trained,
    )

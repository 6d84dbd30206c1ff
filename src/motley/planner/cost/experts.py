"""What a block costs whose rows travel to their experts, as `parallel/experts.py` runs it. Routing is taken as even."""

import math

from motley.models.blocks.shape import BlockShape, Footprint
from motley.models.blocks.splits import ExpertSplit
from motley.planner.cost.anatomy import Body
from motley.planner.cost.blocks import EAGER_VALUES, GROUPED_PACE, HOST_SECONDS, IDLE_ROWS, Device
from motley.planner.cost.comm import balance_traffic
from motley.planner.cost.links import ALL_TO_ALL, SILENCE, message
from motley.planner.cost.loads import NOTHING, ONE, TOKENS
from motley.planner.cost.terms import FP32, Cost, LayerCost, LayerSettings

COUNTING_SECONDS = 6e-4  # in which the device is idle, after the host has waited for the counts
LAUNCHES = 4  # in units of a compiled block's


def ranks_reached(experts: int, top_k: int, ranks: int) -> float:
    """The mean number of ranks that hold at least one of a token's experts."""
    misses_a_rank = math.comb(experts - experts // ranks, top_k) / math.comb(experts, top_k)
    return ranks * (1 - misses_a_rank)


def exchanging_block_cost(block: BlockShape, body: Body, settings: LayerSettings, device: Device) -> LayerCost:
    split, expert = block.split(), block.routed_expert()
    assert isinstance(split, ExpertSplit) and expert is not None
    grid, recompute, width = settings.grid, settings.recompute, body.width
    row = split.routed_width or width
    tokens = TOKENS / grid.slices
    top_k = split.top_k
    copies = ranks_reached(block.experts(), top_k, grid.ep)
    around = block.footprint_around_experts(width, body.spec.trains)
    within = expert.footprint(row, trains=False)

    # Seconds.
    expert_rows = top_k * tokens + IDLE_ROWS * block.experts() / grid.ep * ONE
    experts = device.matmul(expert.work(row) * expert_rows) / GROUPED_PACE
    down = device.matmul(expert.last_matmul_inputs() * row * expert_rows) / GROUPED_PACE
    dense = device.matmul(block.dense_work(width) * (tokens + IDLE_ROWS * ONE))
    moving = device.moving(device.itemsize * tokens)  # of one value for each token
    moving_around = moving * (1 if device.compiled else EAGER_VALUES)
    there_and_back = 2 * (1 + 2 * copies + top_k) * row * moving
    weight_gradients = experts if body.spec.train == "full" else NOTHING
    dense_backward = 2 * dense if body.spec.train == "full" else dense
    experts_again = (copies + top_k) * row * moving
    dense_again = NOTHING
    if recompute != "none":
        experts_again = experts_again + experts - down
        dense_again = dense / 2 + around.forward * moving_around
    if recompute == "blocks":
        experts_again = experts_again + (1 + copies) * row * moving
    forward = experts + dense + there_and_back + (around.forward + 8 * width) * moving_around
    backward = experts + weight_gradients + dense_backward + there_and_back + experts_again + dense_again
    backward = backward + top_k * within.backward * moving + (around.backward + 10 * width) * moving_around

    # Collectives. Only the dense part, which is the shared expert, runs beside a pass's last or first exchange.
    rows = message(ALL_TO_ALL, "ep", device.itemsize * row * copies * tokens)
    router_weights = message(ALL_TO_ALL, "ep", FP32 * top_k * copies * tokens)
    labels = message(ALL_TO_ALL, "ep", 2 * FP32 * top_k * copies * tokens)
    counts = message(ALL_TO_ALL, "ep", 8 * (block.experts() + grid.ep) * ONE)
    balance = balance_traffic(block.experts()) if body.spec.balance_loss else SILENCE
    waited_backward = SILENCE if block.dense_work(width) else rows
    all_backward = (3 if recompute == "blocks" else 2) * rows + router_weights

    cost = Cost(
        forward=forward + COUNTING_SECONDS * ONE,
        backward=backward,
        launch=LAUNCHES * HOST_SECONDS[True],
        forward_traffic=counts + labels + balance + rows,
        backward_traffic=waited_backward + (balance if recompute == "blocks" else SILENCE),
        forward_overlapped=rows,
        backward_overlapped=all_backward - waited_backward,
        forward_cover=dense,
        backward_cover=dense_backward + dense_again + experts_again + weight_gradients,
        activations=_saved_bytes(settings, device, width, row, top_k, copies, around, within) * tokens,
    )
    in_flight = 2 * copies * row
    at_work = top_k * (3 * row + within.saved + expert.last_matmul_inputs())
    return LayerCost(cost, device.itemsize * (in_flight + at_work + 3 * width) * tokens)


def _saved_bytes(
    settings: LayerSettings,
    device: Device,
    width: int,
    row: int,
    top_k: int,
    copies: float,
    around: Footprint,
    within: Footprint,
) -> float:
    """For each token."""
    routes = 4 * settings.grid.ep + 8 * top_k + 8 * top_k * copies
    values: float = width  # the block's input
    if settings.recompute != "selective" or around.saved:
        values += width  # its norm
    if settings.recompute != "blocks":
        values += copies * row
    if settings.recompute == "none":
        values += around.saved + top_k * within.saved
    return routes + device.itemsize * values

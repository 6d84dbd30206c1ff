"""What one rank's share of a block takes: seconds on the device, and bytes kept for the backward pass.

A kernel is bound by arithmetic or by memory. Each block's shape counts the values that it moves and keeps when
compiled. The paces, or efficiencies, are fitted to an H200 by `benchmarks/prediction.py`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from motley.hardware.machine import Hardware
from motley.models.blocks.shape import BlockShape, Footprint
from motley.models.blocks.splits import ExpertSplit, HeadSplit
from motley.planner.cost.loads import LONG_PAIRS, NEAR_PAIRS, NOTHING, ONE, PAIRS, TOKENS, Form
from motley.recipe.schema import Training
from motley.schedule.topology import Grid

MATMUL_PACE = 1.07  # of the sustained rate: between matmuls, a card draws less power and raises its clock
FP8_PACE = 1.95  # of a bf16 matmul's, as the next
GROUPED_PACE = 0.85
MEMORY_PACE = 0.82
CAUSAL_PACE = 1.14  # of attention's sustained rate, for the same reason as a matmul's
LONG_PACE = 1.1  # of attention on one long document, against that on packs
IDLE_ROWS = 150  # a matmul takes as long as if it had these too, since its last tiles leave the card half empty
IDLE_KEYS = 320  # and a query as if it saw these too
ENCODER_IDLE_KEYS = 217
ATTENTION_FORWARD_SHARE = 0.24  # of the time of both passes
EAGER_VALUES = 3.0  # without the compiler, so many times more values move
EAGER_KEPT = 1.5
HOST_SECONDS = {True: 3e-4, False: 7e-4}  # to launch a block's pass, compiled or not


@dataclass(frozen=True)
class Device:
    hardware: Hardware
    itemsize: int
    compiled: bool
    fp8: bool = False

    @property
    def rate(self) -> float:
        """Sustained FLOP/s in this precision."""
        return 1e12 * self.hardware.tflops(self.itemsize)

    def matmul(self, work: Form) -> Form:
        return 2 * work / (MATMUL_PACE * self.rate)

    def attention(self, work: Form) -> Form:
        return 2 * work / (self.rate * self.hardware.attention_tflops / self.hardware.matmul_tflops)

    def moving(self, size: Form) -> Form:
        """Of bytes."""
        return size / (MEMORY_PACE * 1e9 * self.hardware.memory_gbps)

    def seconds_to_move(self, size: float) -> float:
        return float(self.moving(size * ONE) @ ONE)

    @property
    def compute_copy_bytes(self) -> int:
        """A trained weight has a copy in the compute dtype, unless that is fp32."""
        return 0 if self.itemsize == 4 else self.itemsize


class BlockCost(NamedTuple):
    forward: Form  # seconds, as the next four
    backward: Form
    matmuls: Form  # of the forward pass, as the next two
    attention: Form
    last_matmul: Form  # recomputation stops before a layer's
    saved: Form  # bytes, as the next
    transient: Form
    attended: Form  # the values of attention's result


def block_cost(block: BlockShape, width: int, grid: Grid, device: Device, train: Training, in_llm: bool) -> BlockCost:
    """Between the blocks of the LLM the tensor ranks share out the rows. In an encoder, each has them all."""
    trains = train != "frozen"
    split = block.split()
    is_whole_on_tensor_ranks = isinstance(split, HeadSplit) and not grid.splits_heads
    sharers = grid.cp if is_whole_on_tensor_ranks else grid.cp * grid.tp  # the ranks that share the block's work
    rows = TOKENS / sharers
    residual_rows = TOKENS / (grid.slices if in_llm else 1)
    gathered_rows = NOTHING if isinstance(split, ExpertSplit) else TOKENS / grid.cp

    matmul_pace = FP8_PACE if device.fp8 else 1
    idle_rows = IDLE_ROWS * ONE * grid.cp / sharers
    matmuls = device.matmul(block.dense_work(width) * (rows + idle_rows)) / matmul_pace
    if isinstance(split, ExpertSplit):
        routed_rows = split.top_k * rows + IDLE_ROWS * block.experts() / grid.ep * ONE
        matmuls = matmuls + device.matmul(block.expert_work(width) * routed_rows) / GROUPED_PACE
    both_attention_passes = _attention_seconds(block, device, sharers, in_llm)
    attention = ATTENTION_FORWARD_SHARE * both_attention_passes

    footprint = _footprint(block, width, device, trains)
    bytes_moved = device.itemsize * (1 if device.compiled else EAGER_VALUES)
    forward_moves = device.moving(bytes_moved * (footprint.forward * rows + 5 * width * residual_rows))
    backward_moves = device.moving(bytes_moved * (footprint.backward * rows + 7 * width * residual_rows))
    saved = footprint.saved * rows + width * (residual_rows + trains * gathered_rows)
    backward_matmuls = 2 * matmuls if train == "full" else matmuls
    return BlockCost(
        forward=matmuls + attention + forward_moves,
        backward=backward_matmuls + (both_attention_passes - attention) + backward_moves,
        matmuls=matmuls,
        attention=attention,
        last_matmul=device.matmul(block.last_matmul_inputs() * width * rows) / matmul_pace,
        saved=device.itemsize * saved * (1 if device.compiled else EAGER_KEPT),
        transient=device.itemsize * (footprint.transient * rows + 2 * width * (residual_rows + gathered_rows)),
        attended=span.channels * rows if (span := block.attention()) else NOTHING,
    )


def _attention_seconds(block: BlockShape, device: Device, sharers: int, in_llm: bool) -> Form:
    """Of both passes, which have two matmuls and five."""
    span = block.attention()
    if span is None:
        return NOTHING
    pairs = NEAR_PAIRS if span.window else PAIRS + LONG_PAIRS / LONG_PACE
    pairs = (pairs + IDLE_KEYS * TOKENS) / CAUSAL_PACE if in_llm else pairs + ENCODER_IDLE_KEYS * TOKENS
    return device.attention(7 * span.channels * pairs / sharers)


def _footprint(block: BlockShape, width: int, device: Device, trains: bool) -> Footprint:
    forward, backward, saved, transient = block.footprint(width, trains)
    if device.fp8:  # each matmul's input and its output's gradient are read for their range, and written twice
        quantized = 2 * block.last_matmul_inputs() + 2 * width
        return Footprint(
            forward + 2 * quantized, backward + 3 * quantized, saved - quantized / 4, transient + quantized
        )
    remade = block.remade_values() if trains and device.compiled else 0
    return Footprint(forward, backward + remade, saved - remade, transient + remade)

"""What one rank's share of a block takes: seconds on the device, and bytes kept for the backward pass.

A kernel is bound by arithmetic or by memory. The counts of values moved and kept are those of the compiled blocks, and
the paces are fitted to an H200 by `benchmarks/prediction.py`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from motley.models.blocks import AttentionShape, BlockShape, MambaShape, MlpShape, MoeShape
from motley.planner.cost.loads import LONG_PAIRS, NEAR_PAIRS, NOTHING, ONE, PAIRS, TOKENS, Form
from motley.planner.hardware import Hardware
from motley.recipe.schema import Training
from motley.schedule.topology import Grid

MATMUL_PACE = 1.07  # of the sustained rate: between matmuls, a card draws less power and raises its clock
FP8_PACE = 1.95  # of a bf16 matmul's, as the next
GROUPED_PACE = 0.85
MEMORY_PACE = 0.82
LONG_PACE = 1.25  # of attention on one long document, against that on packs
IDLE_ROWS = 150  # a matmul takes as long as if it had these too, since its last tiles leave the card half empty
IDLE_KEYS = 260  # and a query as if it saw these too
SCAN_VALUES = (9, 28)  # a scan with a state of 128 takes as long as moving its input so often: forward, backward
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


class Values(NamedTuple):
    """For each token of a block: values read and written outside matmuls, and those kept."""

    forward: float
    backward: float
    kept: float
    passing: float  # alive beside those while the backward pass is in the block


class Effort(NamedTuple):
    forward: Form
    backward: Form
    last_matmul: Form  # recomputation stops before a layer's
    kept: Form
    passing: Form


def block_effort(block: BlockShape, width: int, grid: Grid, device: Device, train: Training, sliced: bool) -> Effort:
    """`sliced`: it is the LLM's, so between blocks the tensor ranks share out the rows."""
    trains, mixer = train != "frozen", isinstance(block, AttentionShape | MambaShape)
    parts = grid.cp * (grid.tp if grid.splits_heads or not mixer else 1)
    rows, outer = TOKENS / parts, TOKENS / (grid.slices if sliced else 1)
    gathered = NOTHING if isinstance(block, MoeShape) else TOKENS / grid.cp
    idle = IDLE_ROWS * ONE * grid.cp / parts
    inner, pace = _inner_values(block, width, trains), FP8_PACE if device.fp8 else 1
    matmuls = device.matmul(_dense_work(block, width) * (rows + idle)) / pace
    core, last = NOTHING, device.matmul(_last_width(block) * width * rows) / pace
    if device.fp8:  # each matmul's input and its output's gradient are read for their range, and written twice
        ends = 2 * _last_width(block) + 2 * width
        inner = Values(inner.forward + 2 * ends, inner.backward + 3 * ends, inner.kept - ends / 4, inner.passing + ends)
    elif isinstance(block, MlpShape) and block.gated and trains and device.compiled:
        product = block.inner  # of gate and value, which is made again and not kept
        inner = Values(inner.forward, inner.backward + product, inner.kept - product, inner.passing + product)
    if isinstance(block, AttentionShape):
        pairs = NEAR_PAIRS if block.window else PAIRS + LONG_PAIRS / LONG_PACE
        idle_pairs = (IDLE_KEYS if sliced else IDLE_KEYS / 1.2) * TOKENS  # an encoder's items are whole tiles
        core = device.attention(2 * block.heads * block.head_dim * (pairs + idle_pairs) / parts)
    elif isinstance(block, MoeShape):
        routed = block.router.top_k * rows + IDLE_ROWS * block.router.experts / grid.ep * ONE
        matmuls = matmuls + device.matmul(block.expert.work(block.latent or width) * routed) / GROUPED_PACE

    more, size = 1 if device.compiled else EAGER_VALUES, device.itemsize
    kept = inner.kept * rows + width * (outer + trains * gathered)
    moving_onward = device.moving(more * size * (inner.forward * rows + 5 * width * outer))
    moving_back = device.moving(more * size * (inner.backward * rows + 7 * width * outer))
    return Effort(
        forward=matmuls + core + moving_onward,
        backward=(1 + (train == "full")) * matmuls + 2.5 * core + moving_back,
        last_matmul=last,
        kept=size * kept * (1 if device.compiled else EAGER_KEPT),
        passing=size * (inner.passing * rows + 2 * width * (outer + gathered)),
    )


def _dense_work(block: BlockShape, width: int) -> float:
    """Multiply-adds for a token in plain matmuls."""
    if isinstance(block, MambaShape):
        return block.work(width) - 2 * block.inner * block.state
    if isinstance(block, MoeShape):
        return block.work(width) - block.router.top_k * block.expert.work(block.latent or width)
    return block.work(width)


def _last_width(block: BlockShape) -> int:
    if isinstance(block, AttentionShape):
        return block.heads * block.head_dim
    return 0 if isinstance(block, MoeShape) else block.inner


def _inner_values(block: BlockShape, width: int, trains: bool) -> Values:
    match block:
        case AttentionShape(heads, kv_heads, head_dim):
            q, qkv = heads * head_dim, (heads + 2 * kv_heads) * head_dim
            return Values(2 * qkv, 3 * qkv, (1 + block.qk_norm) * qkv + q, qkv + 4 * q)
        case MlpShape(inner, "relu2", gated=False):  # only its result is kept
            return Values(2 * inner, 3 * inner, inner, inner)
        case MlpShape(inner, gated=gated):
            return Values(*(times * inner for times in (2 + gated, 3 + 2 * gated, 1 + gated + trains, 1 + gated)))
        case MambaShape(inner=inner, groups=groups, state=state):
            mixed, scale = inner + 2 * groups * state, inner * (1 + state / 128) / 2
            forward, backward = 2 * mixed + 3 * inner, 3 * mixed + 5 * inner + 4 * width
            states = 2 * inner * state / 64
            kept = 2 * mixed + (2 + trains) * inner
            return Values(forward + SCAN_VALUES[0] * scale, backward + SCAN_VALUES[1] * scale, kept, inner + states)
    router, sent = block.router, block.latent or width
    expert = _inner_values(block.expert, sent, trains)
    routed = Values(2 * sent + expert.forward, 4 * sent + expert.backward, (1 + trains) * sent + expert.kept, 2 * sent)
    shared = _inner_values(block.shared, width, trains) if block.shared else Values(0, 0, 0, 0)
    routing = Values(width + 40 * router.experts, 4 * width + 40 * router.experts, 0, 0)
    return Values(*(router.top_k * a + b + c for a, b, c in zip(routed, shared, routing, strict=True)))

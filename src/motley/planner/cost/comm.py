"""The collectives within a block, as `parallel/` makes them. Each has its transpose in the backward pass."""

from typing import NamedTuple

from motley.models.blocks.shape import BlockShape
from motley.models.blocks.splits import ExpertSplit, HeadSplit
from motley.parallel.heads import group_repeats
from motley.planner.cost.links import ALL_TO_ALL, GATHER, SCATTER, SILENCE, SUM, Traffic, message
from motley.planner.cost.loads import DOCUMENTS, ONE, TOKENS
from motley.schedule.topology import Grid


class Comm(NamedTuple):
    forward: Traffic
    backward: Traffic
    closing: Traffic = SILENCE  # of the forward pass, what follows its last matmul


def sequence_comm(width: int, grid: Grid, itemsize: int) -> tuple[Traffic, Traffic]:
    """Gathering the tensor ranks' rows, and scattering their sum."""
    rows = width * itemsize * TOKENS / grid.cp
    return message(GATHER, "tp", rows / grid.tp), message(SCATTER, "tp", rows)


def encoder_comm(width: int, itemsize: int) -> Comm:
    total = message(SUM, "tp", width * itemsize * TOKENS)
    return Comm(total, total, total)


def decoder_comm(block: BlockShape, width: int, grid: Grid, itemsize: int, balanced: bool) -> Comm:
    """Groups of one rank are not left out here. They cost nothing, and are not counted."""
    split = block.split()
    if split is None:
        return Comm(SILENCE, SILENCE)
    if isinstance(split, ExpertSplit):
        return _expert_comm(split, block.experts(), width, grid, itemsize, balanced)
    gather, scatter = sequence_comm(width, grid, itemsize)
    if not isinstance(split, HeadSplit):
        return Comm(gather + scatter, gather + scatter, closing=scatter)
    inside = _head_traffic(split, grid, itemsize)
    if not grid.splits_heads:
        return Comm(gather + inside, scatter + inside)
    return Comm(gather + inside + scatter, gather + inside + scatter, closing=scatter)


def _expert_comm(split: ExpertSplit, experts: int, width: int, grid: Grid, itemsize: int, balanced: bool) -> Comm:
    rows = split.top_k * TOKENS / grid.slices
    there_and_back = 2 * message(ALL_TO_ALL, "ep", (split.routed_width or width) * itemsize * rows)
    row_counts = message(ALL_TO_ALL, "ep", 8 * experts * ONE)
    balance_counts = message(SUM, "slices", 4 * experts * (DOCUMENTS + ONE)) if balanced else SILENCE
    return Comm(there_and_back + balance_counts + row_counts, there_and_back)


def _head_traffic(split: HeadSplit, grid: Grid, itemsize: int) -> Traffic:
    """The two all-to-alls of context parallelism, and the all-reduce of a norm that spans tensor ranks."""
    tp = grid.tp if grid.splits_heads else 1
    rows = TOKENS / grid.cp
    groups = split.groups * group_repeats(split.heads, split.groups, tp * grid.cp)
    inputs = split.heads * split.inputs_by_head + groups * split.inputs_by_group
    outputs = split.heads * split.head_dim
    traffic = message(ALL_TO_ALL, "cp", (inputs + outputs) / tp * itemsize * rows, 2 * ONE)
    if split.norm_width and (outputs // tp) % split.norm_width:
        traffic += message(SUM, "tp", 4 * split.heads * rows)
    return traffic

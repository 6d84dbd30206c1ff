"""The collectives within a block, as `parallel/` makes them. Each has its transpose in the backward pass."""

from typing import NamedTuple

from motley.models.blocks.shape import BlockShape
from motley.models.blocks.splits import ExpertSplit, HeadSplit
from motley.parallel.heads import group_repeats
from motley.planner.cost.links import ALL_TO_ALL, GATHER, SCATTER, SILENCE, SUM, Traffic, message
from motley.planner.cost.loads import DOCUMENTS, NOTHING, ONE, TOKENS, Form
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
    if isinstance(split, ExpertSplit):  # whose rows stay; `experts.py` has the other case
        return Comm(balance_traffic(block.experts()) if balanced else SILENCE, SILENCE)
    gather, scatter = sequence_comm(width, grid, itemsize)
    if not isinstance(split, HeadSplit):
        return Comm(gather + scatter, gather + scatter, closing=scatter)
    inside = _head_traffic(split, grid, itemsize)
    if not grid.splits_heads:
        return Comm(gather + inside, scatter + inside)
    return Comm(gather + inside + scatter, gather + inside + scatter, closing=scatter)


def balance_traffic(experts: int) -> Traffic:
    """The ranks that share a pack sum each document's tokens for each expert."""
    return message(SUM, "slices", 4 * experts * (DOCUMENTS + ONE))


def kept_exchange_values(blocks: list[BlockShape], width: int, grid: Grid, in_llm: bool) -> Form:
    """The results of these blocks' collectives that selective recomputation keeps. The last one's is not needed."""
    values = NOTHING
    if grid.tp > 1:
        values = (len(blocks) - 1) * width * TOKENS / (grid.slices if in_llm else 1)
    for block in blocks:
        if isinstance(split := block.split(), HeadSplit) and grid.cp > 1:
            values = values + _exchanged_by_heads(split, grid) * TOKENS / grid.cp
    return values


def _exchanged_by_heads(split: HeadSplit, grid: Grid) -> float:
    """For each token, the values that a tensor rank hands to context parallelism's two all-to-alls."""
    tp = grid.tp if grid.splits_heads else 1
    groups = split.groups * group_repeats(split.heads, split.groups, tp * grid.cp)
    inputs = split.heads * split.inputs_by_head + groups * split.inputs_by_group
    return (inputs + split.heads * split.head_dim) / tp


def _head_traffic(split: HeadSplit, grid: Grid, itemsize: int) -> Traffic:
    """The two all-to-alls of context parallelism, and the all-reduce of a norm that spans tensor ranks."""
    tp = grid.tp if grid.splits_heads else 1
    rows = TOKENS / grid.cp
    outputs = split.heads * split.head_dim
    traffic = message(ALL_TO_ALL, "cp", _exchanged_by_heads(split, grid) * itemsize * rows, 2 * ONE)
    if split.norm_width and (outputs // tp) % split.norm_width:
        traffic += message(SUM, "tp", 4 * split.heads * rows)
    return traffic

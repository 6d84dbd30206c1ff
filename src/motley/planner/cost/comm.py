"""The collectives within a block, as `parallel/` makes them. Each has its transpose in the backward pass."""

from typing import NamedTuple

from motley.models.blocks import AttentionShape, BlockShape, MambaShape, MoeShape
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
    if isinstance(block, MoeShape):
        experts, rows = block.router.experts, block.router.top_k * TOKENS / grid.slices
        trades = 2 * message(ALL_TO_ALL, "ep", (block.latent or width) * itemsize * rows)
        counts = balanced * message(SUM, "slices", 4 * experts * (DOCUMENTS + ONE))
        return Comm(trades + counts + message(ALL_TO_ALL, "ep", 8 * experts * ONE), trades)
    gather, scatter = sequence_comm(width, grid, itemsize)
    if not isinstance(block, AttentionShape | MambaShape):
        return Comm(gather + scatter, gather + scatter, scatter)
    inside = _mixer_comm(block, grid, itemsize)
    if not grid.splits_heads:
        return Comm(gather + inside, scatter + inside)
    return Comm(gather + inside + scatter, gather + inside + scatter, scatter)


def _mixer_comm(block: AttentionShape | MambaShape, grid: Grid, itemsize: int) -> Traffic:
    tp, rows, channels = grid.tp if grid.splits_heads else 1, TOKENS / grid.cp, block.heads * block.head_dim
    if isinstance(block, AttentionShape):
        groups, by_head, by_group = block.kv_heads, channels, 2 * block.head_dim
    else:
        groups, by_head, by_group = block.groups, channels + block.heads, 2 * block.state
    traded = by_head + by_group * groups * group_repeats(block.heads, groups, tp * grid.cp)
    traffic = message(ALL_TO_ALL, "cp", (traded + channels) / tp * itemsize * rows, 2 * ONE)
    if isinstance(block, MambaShape) and channels // tp % block.norm_width:
        traffic += message(SUM, "tp", 4 * block.heads * rows)
    return traffic

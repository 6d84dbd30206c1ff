"""The collectives within a block, as `parallel/` makes them. Each has its transpose in the backward pass."""

from typing import NamedTuple

from motley.models.blocks import AttentionShape, BlockShape, MambaShape, MoeShape
from motley.parallel.heads import group_repeats
from motley.planning.links import GATHER, SCATTER, SILENCE, SUM, TRADE, Traffic, message
from motley.planning.loads import DOCUMENTS, ONE, TOKENS
from motley.schedule.topology import Grid


class Talk(NamedTuple):
    forward: Traffic
    backward: Traffic
    closing: Traffic = SILENCE  # of the forward pass, what follows its last matmul


def sequence_talk(width: int, grid: Grid, itemsize: int) -> tuple[Traffic, Traffic]:
    """Gathering the tensor ranks' rows, and scattering their sum."""
    rows = width * itemsize * TOKENS / grid.cp
    return message(GATHER, "tp", rows / grid.tp), message(SCATTER, "tp", rows)


def encoder_talk(width: int, itemsize: int) -> Talk:
    total = message(SUM, "tp", width * itemsize * TOKENS)
    return Talk(total, total, total)


def decoder_talk(block: BlockShape, width: int, grid: Grid, itemsize: int, balanced: bool) -> Talk:
    """Groups of one rank are not left out here. They cost nothing, and are not counted."""
    if isinstance(block, MoeShape):
        experts, rows = block.router.experts, block.router.top_k * TOKENS / grid.slices
        trades = 2 * message(TRADE, "ep", (block.latent or width) * itemsize * rows)
        counts = balanced * message(SUM, "slices", 4 * experts * (DOCUMENTS + ONE))
        return Talk(trades + counts + message(TRADE, "ep", 8 * experts * ONE), trades)
    gather, scatter = sequence_talk(width, grid, itemsize)
    if not isinstance(block, AttentionShape | MambaShape):
        return Talk(gather + scatter, gather + scatter, scatter)
    inside = _mixer_talk(block, grid, itemsize)
    if not grid.splits_heads:
        return Talk(gather + inside, scatter + inside)
    return Talk(gather + inside + scatter, gather + inside + scatter, scatter)


def _mixer_talk(block: AttentionShape | MambaShape, grid: Grid, itemsize: int) -> Traffic:
    tp, rows, channels = grid.tp if grid.splits_heads else 1, TOKENS / grid.cp, block.heads * block.head_dim
    if isinstance(block, AttentionShape):
        groups, by_head, by_group = block.kv_heads, channels, 2 * block.head_dim
    else:
        groups, by_head, by_group = block.groups, channels + block.heads, 2 * block.state
    traded = by_head + by_group * groups * group_repeats(block.heads, groups, tp * grid.cp)
    traffic = message(TRADE, "cp", (traded + channels) / tp * itemsize * rows, 2 * ONE)
    if isinstance(block, MambaShape) and channels // tp % block.norm_width:
        traffic += message(SUM, "tp", 4 * block.heads * rows)
    return traffic

"""The table of which rank holds what."""

from motley.engine.job import Job
from motley.engine.logging.reporter import Reporter
from motley.models.part_spec import PartSpec
from motley.recipe.ranks import format_ranks
from motley.recipe.schema import LLM
from motley.schedule.topology import Grid

HEADER = ("ranks", "hold", "weights", "training", "layout")


def show_ranks(job: Job, reporter: Reporter) -> None:
    reporter.table(HEADER, rank_rows(job))


def rank_rows(job: Job) -> list[tuple[str, ...]]:
    """A row under `HEADER` for each encoder and projector, and for each of the LLM's pipeline stages."""
    rows = []
    for part in job.assembly.parts().values():
        grid = job.topology.grids()[part.module]
        if part.name == LLM:
            rows += [_row(part, grid, stage, layers) for stage, layers in enumerate(job.stages)]
        else:
            rows.append(_row(part, grid))
    return rows


def _row(part: PartSpec, grid: Grid, stage: int = 0, layers: range | None = None) -> tuple[str, ...]:
    network = part.skeleton(layers=layers) if layers else part.skeleton()
    total = sum(parameter.numel() for parameter in network.parameters())
    trained = sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)
    name = f"{LLM} layers {format_ranks(layers)}" if layers and grid.pp > 1 else part.name
    training = f"lora, {_short_count(trained)}" if part.train == "lora" else part.train
    is_replicated = not network.shardable and len(grid.ranks) > 1
    layout = "a copy on each" if is_replicated else layout_words(grid)
    return format_ranks(grid.stage(stage)), name, _short_count(total), training, layout


def layout_words(grid: Grid) -> str:
    """A module's layout in a few words, such as "dp 2 (sharded) × tp 4, ep 2"."""
    axes = []
    if grid.dp > 1:
        axes.append(f"dp {grid.dp} ({_replication_words(grid)})")
    for name, size in (("tp", grid.tp), ("cp", grid.cp), ("pp", grid.pp)):
        if size > 1:
            axes.append(f"{name} {size}")

    words = [" × ".join(axes) or "whole"]
    for name, size in (("interleave", grid.interleave), ("ep", grid.ep)):
        if size > 1:
            words.append(f"{name} {size}")
    if grid.tp > 1 and not grid.splits_heads:
        words.append("tp on MLPs only")
    return ", ".join(words)


def _replication_words(grid: Grid) -> str:
    if grid.replicate == grid.dp:
        return "replicas"
    if grid.replicate == 1:
        return "sharded"
    return f"replicate {grid.replicate}"


def _short_count(count: int) -> str:
    """Such as 1.2B, 350.0M or 512."""
    for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "K")):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return str(count)

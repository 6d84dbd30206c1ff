"""The table of which rank holds what."""

from motley.engine.job import Job
from motley.engine.logging.reporter import Reporter
from motley.recipe.ranks import format_ranks
from motley.recipe.schema import LLM
from motley.schedule.topology import Grid

HEADER = ("ranks", "hold", "weights", "training", "layout")


def show_ranks(job: Job, reporter: Reporter) -> None:
    reporter.table(HEADER, rank_rows(job))


def rank_rows(job: Job) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for part in job.assembly.parts().values():
        grid = job.topology.grids()[part.module]
        for stage, layers in enumerate(job.stages if part.name == LLM else (None,)):
            parameters = list(part.skeleton(**({"layers": layers} if layers else {})).parameters())
            total = sum(parameter.numel() for parameter in parameters)
            trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
            name = f"{LLM} layers {format_ranks(layers)}" if layers and grid.pp > 1 else part.name
            training = f"lora, {_short(trained)}" if part.train == "lora" else part.train
            copied = part.name.endswith(".projector") and len(grid.ranks) > 1
            layout = "a copy on each" if copied else layout_words(grid)
            rows.append((format_ranks(grid.stage(stage)), name, _short(total), training, layout))
    return rows


def layout_words(grid: Grid) -> str:
    kind = {1: "sharded", grid.dp: "replicas"}.get(grid.replicate, f"replicate {grid.replicate}")
    sizes = [f"dp {grid.dp} ({kind})"] * (grid.dp > 1)
    sizes += [f"{name} {size}" for name in ("tp", "cp", "pp") if (size := getattr(grid, name)) > 1]
    notes = [f"{name} {size}" for name in ("interleave", "ep") if (size := getattr(grid, name)) > 1]
    notes += ["tp on MLPs only"] * (grid.tp > 1 and not grid.splits_heads)
    return ", ".join([" × ".join(sizes) or "whole", *notes])


def _short(count: int) -> str:
    size, unit = next(((size, unit) for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "K")) if count >= size), (1, ""))
    return f"{count / size:.1f}{unit}" if unit else str(count)

"""Write one HTML page about a run."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from motley.engine.checkpoint.best import History, best_folder, no_best
from motley.engine.checkpoint.format import names_best, run_of
from motley.engine.logging.metrics import EXPERTS, METRICS, OVERVIEW, SCORES, TRACES, read_metrics
from motley.errors import MotleyError, counted, first_line
from motley.output_files import write_file
from motley.paths import local_path
from motley.reports import maps, samples, sections
from motley.reports.markup import Markup, element

REPORT = "report.html"
SIGNATURE = " · Motley</title>"  # by which an earlier report is known, so that it may be replaced


def report(run: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> Path:
    """Writes the page, by default into the run, and returns its file. It reads nothing outside the run's folder."""
    folder, checkpoint = _run_and_checkpoint(run)
    page = sections.page(folder.name, _body(folder, checkpoint))
    file = local_path("--output", output) if output is not None else folder / REPORT
    if file.is_dir():
        file /= REPORT
    write_file("--output", file, page, SIGNATURE)
    return file


def _run_and_checkpoint(run: str | os.PathLike[str]) -> tuple[Path, Path | None]:
    """The run's folder, and that of a checkpoint if `run` names one."""
    path = local_path("RUN", run).absolute()
    if (path / METRICS).is_file():  # a run may itself lie in a folder called `checkpoints`
        return path, None
    folder = run_of(path)
    if not (folder / METRICS).is_file():
        raise MotleyError(f"{run}: holds no {METRICS}; give the `output` folder of a run that has been trained")
    checkpoint = best_folder(folder) if names_best(path) else path
    if checkpoint is None:
        raise no_best(folder)
    return folder, checkpoint


def _body(folder: Path, checkpoint: Path | None) -> list[Markup]:
    metrics = sections.Metrics(read_metrics(folder))
    expert_loads = _draw_file(folder / EXPERTS, lambda loads: [maps.expert_map(loads["step"], loads["tokens"])])
    overview = _draw_file(folder / OVERVIEW, _overview)
    subtitle, data_and_ranks = overview[:1], overview[1:]
    return [
        *subtitle,
        sections.headline(metrics, _best(folder)),
        *sections.section("Learning", sections.learning(metrics)),
        *sections.section("Held-out samples", _held_out(folder, checkpoint)),
        *sections.section("Speed", sections.speed(metrics)),
        *sections.section("Timeline", _latest_timeline(folder)),
        *sections.section("Experts", sections.expert_curves(metrics) + expert_loads),
        *data_and_ranks,
        *_recipe(folder / "recipe.yaml"),
    ]


def _best(folder: Path) -> tuple[int, float] | None:
    saved = History.of_checkpoints(folder)
    return None if saved.best_step is None else (saved.best_step, saved.losses[saved.best_step])


def _held_out(folder: Path, checkpoint: Path | None) -> list[Markup]:
    """What `motley eval` has stored of this checkpoint, or else of the one that it scored last."""
    stored = [file for file in (folder / SCORES).glob("step-*.json") if not checkpoint or file.stem == checkpoint.name]
    if not stored:
        which = "this checkpoint" if checkpoint else "this run"
        return [_remark(f"`motley eval` on {which} adds its scores here, and some samples with their answers.")]
    return _draw_file(max(stored, key=lambda file: file.stat().st_mtime_ns), samples.held_out)


def _overview(overview: dict[str, Any]) -> list[Markup]:
    """The line under the title, and then the sections on data and ranks."""
    return [
        element("p", f"{counted(overview['ranks'], 'rank')} on {overview['device']}"),
        *sections.section("Data", sections.data(overview)),
        *sections.section("Ranks", sections.ranks(overview)),
    ]


def _latest_timeline(folder: Path) -> list[Markup]:
    latest = max((folder / TRACES).glob("step-*.json"), default=None)
    if latest is None:
        return [_remark("train.trace_steps chooses steps to record.")]
    timeline = _draw_file(latest, lambda trace: [maps.timeline(trace)])
    return [*timeline, _remark(f"Perfetto opens {TRACES}/{latest.name}.")]


def _recipe(file: Path) -> list[Markup]:
    if not file.exists():
        return []
    text = file.read_text(encoding="utf-8", errors="replace")
    return [element("details", element("summary", "Recipe"), element("pre", text))]


def _draw_file(file: Path, draw: Callable[[Any], list[Markup]]) -> list[Markup]:
    """Draws a JSON file's content. A missing file gives nothing, and a damaged one a remark in its place."""
    try:
        return draw(json.loads(file.read_bytes())) if file.exists() else []
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        return [_remark(f"{file.name} is damaged: {first_line(error)}")]


def _remark(text: str) -> Markup:
    return element("p", text, class_="wide")

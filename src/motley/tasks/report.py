"""One page about a run."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from motley.engine.logging.metrics import EXPERTS, METRICS, OVERVIEW, TRACES, read_metrics
from motley.errors import MotleyError, counted, first_line
from motley.output_files import write_file
from motley.paths import local_path
from motley.reports import maps, sections
from motley.reports.markup import Markup, element

REPORT = "report.html"
SIGNATURE = " · Motley</title>"


def report(run: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> Path:
    """Writes the page, by default into the run, and returns its file. It reads nothing outside the run's folder."""
    folder = local_path("RUN", run).absolute()
    if folder.parent.name == "checkpoints" and not (folder / METRICS).is_file():  # a run may lie in such a folder too
        folder = folder.parent.parent
    if not (folder / METRICS).is_file():
        raise MotleyError(f"{run}: holds no {METRICS}; give the `output` folder of a run that has been trained")
    metrics = sections.Metrics(read_metrics(folder))
    experts = _drawn(folder / EXPERTS, lambda own: [maps.expert_map(own["step"], own["tokens"])])
    traces = sorted((folder / TRACES).glob("step-*.json"))
    timeline = _drawn(traces[-1], lambda own: [maps.timeline(own)]) if traces else []
    hint = f"Perfetto opens {TRACES}/{traces[-1].name}." if traces else "train.trace_steps chooses steps to record."
    recipe = [file.read_text(encoding="utf-8", errors="replace") for file in folder.glob("recipe.yaml")]
    overview = _drawn(folder / OVERVIEW, _overview)
    body = [
        *overview[:1],
        sections.headline(metrics),
        *sections.section("Learning", sections.learning(metrics)),
        *sections.section("Speed", sections.speed(metrics)),
        *sections.section("Timeline", [*timeline, element("p", hint, class_="wide")]),
        *sections.section("Experts", sections.expert_curves(metrics) + experts),
        *overview[1:],
        *(element("details", element("summary", "Recipe"), element("pre", text)) for text in recipe),
    ]
    file = local_path("--output", output) if output is not None else folder / REPORT
    file = file / REPORT if file.is_dir() else file
    write_file("--output", file, sections.page(folder.name, body), SIGNATURE)
    return file


def _overview(overview: dict[str, Any]) -> list[Markup]:
    """The line under the title, and then two sections."""
    return [
        element("p", f"{counted(overview['ranks'], 'rank')} on {overview['device']}"),
        *sections.section("Data", sections.data(overview)),
        *sections.section("Ranks", sections.ranks(overview)),
    ]


def _drawn(file: Path, draw: Callable[[Any], list[Markup]]) -> list[Markup]:
    """Nothing for a file that the run does not have. A damaged one is named in its place."""
    try:
        return draw(json.loads(file.read_bytes())) if file.exists() else []
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        return [element("p", f"{file.name} is damaged: {first_line(error)}", class_="wide")]

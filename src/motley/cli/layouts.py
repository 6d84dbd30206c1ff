"""What `plan` and `bench` print."""

from collections.abc import Sequence
from dataclasses import asdict
from textwrap import indent
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from motley.cli.results import plain_console

if TYPE_CHECKING:
    from motley.tasks.bench import Benched
    from motley.tasks.plan import Planned

LEAST_SHARE_SHOWN = 0.005  # of a step's time
SPENT_ON = {
    "llm": "LLM",
    "exchange": "waiting for the exchange",
    "pipeline": "waiting in the pipeline",
    "replicas": "waiting for other replicas",
}


def plan_json(plan: "Planned") -> dict[str, Any]:
    return {**asdict(plan), "overrides": plan.overrides, "lines": plan.lines}


def bench_json(result: "Benched") -> dict[str, Any]:
    return {**asdict(result), "predicted": plan_json(result.predicted)}


def show_plans(plans: Sequence["Planned"]) -> None:
    console = plain_console()
    table = _table("step", "tokens/s", "utilisation", "GiB")
    for number, plan in enumerate(plans, 1):
        figures = f"{plan.step_s:.3g} s", f"{plan.tokens_per_s:,.0f}", f"{plan.utilisation:.0%}", f"{plan.peak_gib:.1f}"
        table.add_row(str(number), *figures, _layout_cell(plan))
    console.print("\nPredicted:", table)
    for number, plan in enumerate(plans, 1):
        heading = Text.assemble((f"{number}. {plan.placement.capitalize()}.", "bold"), f" Time: {_time_shares(plan)}")
        console.print(heading, indent(plan.lines, "   "), "", sep="\n", soft_wrap=True)


def show_bench(results: Sequence["Benched"]) -> None:
    table = _table("tokens/s", "predicted", "off by", "GiB", "predicted", "off by")
    for number, result in enumerate(results, 1):
        speed = _compared_cells(result.tokens_per_s, result.predicted.tokens_per_s, ",.0f")
        memory = _compared_cells(result.peak_gib, result.predicted.peak_gib, ".1f")
        table.add_row(str(number), *speed, *memory, _layout_cell(result.predicted))
    plain_console().print(table)


def _table(*figures: str) -> Table:
    """A table of layouts: a number, a column for each of the `figures`, and the layout."""
    columns = (Column(name, justify="right", no_wrap=True) for name in figures)
    return Table("", *columns, "layout", box=box.SIMPLE_HEAD, pad_edge=False)


def _layout_cell(plan: "Planned") -> Text:
    return Text(f"{plan.layout} (the recipe's)" if plan.as_written else plan.layout)


def _time_shares(plan: "Planned") -> str:
    shown = {SPENT_ON.get(kind, kind): share for kind, share in plan.time.items() if share >= LEAST_SHARE_SHOWN}
    return ", ".join(f"{label} {share:.0%}" for label, share in shown.items())


def _compared_cells(measured: float | None, predicted: float, spec: str) -> tuple[str, str, str]:
    """The measured figure, the predicted one, and the prediction's error."""
    if not measured:
        return "out of memory", format(predicted, spec), ""
    return format(measured, spec), format(predicted, spec), f"{predicted / measured - 1:+.0%}"

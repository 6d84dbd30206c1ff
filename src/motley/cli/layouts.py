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

SPENT_ON = {
    "llm": "LLM",
    "exchange": "waiting for the exchange",
    "pipeline": "waiting in the pipeline",
    "replicas": "waiting for other replicas",
}


def plan_json(plan: "Planned") -> dict[str, Any]:
    return {**asdict(plan), "overrides": plan.overrides, "lines": plan.lines}


def _table(*figures: str) -> Table:
    columns = (Column(name, justify="right", no_wrap=True) for name in figures)
    return Table("", *columns, "layout", box=box.SIMPLE_HEAD, pad_edge=False)


def _named(plan: "Planned") -> Text:
    return Text(plan.layout + " (the recipe's)" * plan.as_written)


def show_plans(plans: Sequence["Planned"]) -> None:
    console, table = plain_console(), _table("step", "tokens/s", "utilisation", "GiB")
    for number, plan in enumerate(plans, 1):
        figures = f"{plan.step_s:.3g} s", f"{plan.tokens_per_s:,.0f}", f"{plan.utilisation:.0%}", f"{plan.peak_gib:.1f}"
        table.add_row(str(number), *figures, _named(plan))
    console.print("\nPredicted:", table)
    for number, plan in enumerate(plans, 1):
        shares = ", ".join(f"{SPENT_ON.get(kind, kind)} {own:.0%}" for kind, own in plan.time.items() if own >= 0.005)
        heading = Text.assemble((f"{number}. {plan.placement.capitalize()}.", "bold"), f" Time: {shares}")
        console.print(heading, indent(plan.lines, "   "), "", sep="\n", soft_wrap=True)


def show_bench(results: Sequence["Benched"]) -> None:
    table = _table("tokens/s", "predicted", "off by", "GiB", "predicted", "off by")
    for number, own in enumerate(results, 1):
        pairs = (own.tokens_per_s, own.predicted.tokens_per_s, ",.0f"), (own.peak_gib, own.predicted.peak_gib, ".1f")
        cells = []
        for measured, predicted, form in pairs:
            off = f"{predicted / measured - 1:+.0%}" if measured else ""
            cells += [format(measured, form) if measured else "out of memory", format(predicted, form), off]
        table.add_row(str(number), *cells, _named(own.predicted))
    plain_console().print(table)

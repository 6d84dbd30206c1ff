"""What the page says, section by section."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from motley.data.conversation import NOUNS
from motley.errors import counted
from motley.recipe.ranks import parse_ranks
from motley.reports import maps
from motley.reports.charts import Series, curves, figure, histogram
from motley.reports.markup import Markup, element, short, table

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
WAITS = {"data": "data_wait_s", "exchange": "exchange_wait_s", "pipeline": "pipeline_wait_s", "saving": "save_pause_s"}


@dataclass(frozen=True)
class Metrics:
    lines: Sequence[Mapping[str, Any]]

    def __getitem__(self, name: str) -> Series:
        """Steps and values, less those that were not finite."""
        pairs = ((line["step"], line.get(name)) for line in self.lines)
        return [(step, value) for step, value in pairs if isinstance(value, int | float) and abs(value) < 1e300]

    def by_part(self, name: str) -> dict[str, Series]:
        keys = dict.fromkeys(key for line in self.lines for key in line if key.startswith(f"{name}/"))
        return {key.partition("/")[2]: self[key] for key in keys}


def page(name: str, body: list[Markup]) -> str:
    style = Markup((Path(__file__).parent / "style.css").read_text(encoding="utf-8"))
    metas = Markup(
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
    )
    head = element("head", metas, element("title", f"{name} · Motley"), element("style", style))
    return f"<!doctype html>\n{element('html', head, element('body', element('h1', name), body), lang='en')}\n"


def section(title: str, figures: list[Markup]) -> list[Markup]:
    return [element("h2", title), element("div", figures, class_="cards")] if figures else []


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def headline(metrics: Metrics) -> Markup:
    def last(values: list[float]) -> float:
        return values[-1]

    shown: list[tuple[str, str, Callable[[list[float]], float], Callable[[float], str]]] = [
        ("steps", "step", last, "{:,}".format),
        ("last loss", "loss", last, short),
        ("last evaluation loss", "eval_loss", last, short),
        ("tokens", "tokens", sum, short),
        ("tokens/s, median", "tokens_per_s", median, "{:,.0f}".format),
        ("utilisation, median", "utilisation", median, _percent),
        ("peak memory", "peak_gib", max, "{:.1f} GiB".format),
    ]
    cards = [
        element("div", element("b", form(pick(values))), element("span", label))
        for label, name, pick, form in shown
        if (values := [value for _, value in metrics[name]])
    ]
    return element("div", cards, class_="figures")


def learning(metrics: Metrics) -> list[Markup]:
    return [
        *curves("Loss", {"training": metrics["loss"], "evaluation": metrics["eval_loss"]}),
        *curves("Gradient norm", metrics.by_part("grad_norm") | {"all": metrics["grad_norm"]}),
        *curves("Learning rate", metrics.by_part("lr") or {"lr": metrics["lr"]}, zero=True),
    ]


def speed(metrics: Metrics) -> list[Markup]:
    waits = {label: metrics[name] for label, name in WAITS.items() if any(value for _, value in metrics[name])}
    return [
        *curves("Tokens a second", {"tokens/s": metrics["tokens_per_s"]}, zero=True),
        *curves("Utilisation of the matmul rate", {"utilisation": metrics["utilisation"]}, _percent, zero=True),
        *curves("Seconds of waiting in a step", waits, zero=True, named=True),
    ]


def expert_curves(metrics: Metrics) -> list[Markup]:
    return [
        *curves("Busiest expert against the mean", {"busiest": metrics["busiest_expert"]}),
        *curves("Experts without a token", {"idle": metrics["idle_experts"]}, _percent, zero=True),
        *curves("Balance loss", {"balance loss": metrics["balance_loss"]}),
    ]


def data(overview: Mapping[str, Any]) -> list[Markup]:
    facts, lengths = table((), _facts(overview["data"])), overview["lengths"]
    return [
        histogram("Samples by their tokens", lengths["samples"], lengths["width"]),
        element("figure", facts, class_="double"),
    ]


def _facts(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    def spread(own: Mapping[str, int]) -> str:
        own = {"p95": own.get("most_but_few", 0), **own}  # its name in the runs of 0.1.0
        return "least {least:,}, median {median:,}, 95% up to {p95:,}, most {most:,}".format(**own)

    yield "samples", f"{summary['samples']:,}"
    yield from (("drawn", f"{share:.1%} from {path}") for path, share in summary["mixture"])
    yield "tokens", f"{summary['lengths']['total']:,}, of which {summary['supervised']:,} supervised"
    yield "tokens of a sample", spread(summary["lengths"])
    for name, (kind, rows) in summary["items"].items():
        yield f"encoders.{name}", counted(rows["count"], NOUNS[kind])
        if rows["count"]:
            yield "tokens of one", spread(rows)
    yield "truncated", f"{summary['truncated']:,}"
    yield "skipped", ", ".join(f"{count:,} × {reason}" for reason, count in summary["skipped"].items()) or "0"


def ranks(overview: Mapping[str, Any]) -> list[Markup]:
    holders = overview["holders"]
    drawn = maps.rank_map(overview["ranks"], [(own["hold"], parse_ranks(own["ranks"].split(","))) for own in holders])
    return [drawn, figure("Modules", table(list(holders[0]), (list(own.values()) for own in holders)), wide=True)]

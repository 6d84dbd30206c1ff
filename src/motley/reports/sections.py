"""What the page says, section by section."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from motley.data.conversation import NOUNS
from motley.engine.input.summary import Omissions
from motley.errors import counted
from motley.recipe.ranks import parse_ranks
from motley.reports import maps
from motley.reports.charts import Series, curves, figure, histogram
from motley.reports.markup import Markup, element, short, table

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
WAITS = {"data": "data_wait_s", "exchange": "exchange_wait_s", "pipeline": "pipeline_wait_s", "saving": "save_pause_s"}


@dataclass(frozen=True)
class Metrics:
    """The lines of `metrics.jsonl`, as a series for each metric."""

    lines: Sequence[Mapping[str, Any]]

    def __getitem__(self, name: str) -> Series:
        """A metric's steps and values, without those that are not finite."""
        pairs = ((line["step"], line.get(name)) for line in self.lines)
        return [(step, value) for step, value in pairs if isinstance(value, int | float) and abs(value) < 1e300]

    def by_part(self, name: str) -> dict[str, Series]:
        """The series of the metrics `name/PART`, by part."""
        keys = dict.fromkeys(key for line in self.lines for key in line if key.startswith(f"{name}/"))
        return {key.partition("/")[2]: self[key] for key in keys}


def page(name: str, body: list[Markup]) -> str:
    style = Markup((Path(__file__).parent / "style.css").read_text(encoding="utf-8"))
    metas = Markup(
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
    )
    head = element("head", metas, element("title", f"{name} · Motley"), element("style", style))
    html = element("html", head, element("body", element("h1", name), body), lang="en")
    return f"<!doctype html>\n{html}\n"


def section(title: str, figures: list[Markup]) -> list[Markup]:
    """A heading with its figures, or nothing if there are none."""
    return [element("h2", title), element("div", figures, class_="cards")] if figures else []


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def headline(metrics: Metrics, best: tuple[int, float] | None) -> Markup:
    """The run in a few large figures. `best` is the best checkpoint's step and held-out loss."""

    def last(values: list[float]) -> float:
        return values[-1]

    # A label, its metric, how the steps' values become one, and how that is written.
    shown: list[tuple[str, str, Callable[[list[float]], float], Callable[[float], str]]] = [
        ("steps", "step", last, "{:,}".format),
        ("last loss", "loss", last, short),
        ("last evaluation loss", "eval_loss", last, short),
        ("tokens", "tokens", sum, short),
        ("tokens/s, median", "tokens_per_s", median, "{:,.0f}".format),
        ("utilisation, median", "utilisation", median, _percent),
        ("peak memory", "peak_gib", max, "{:.1f} GiB".format),
    ]
    cards = []
    for label, name, summarise, spell in shown:
        if values := [value for _, value in metrics[name]]:
            cards.append(element("div", element("b", spell(summarise(values))), element("span", label)))
    if best:
        step, loss = best
        cards.append(element("div", element("b", short(loss)), element("span", f"best checkpoint, step {step:,}")))
    return element("div", cards, class_="figures")


def learning(metrics: Metrics) -> list[Markup]:
    return [
        *curves("Loss", {"training": metrics["loss"], "evaluation": metrics["eval_loss"]}),
        *curves("Reward margin", {"training": metrics["margin"], "evaluation": metrics["eval_margin"]}),
        *curves("Accuracy", {"training": metrics["accuracy"], "evaluation": metrics["eval_accuracy"]}, _percent),
        *curves("Gradient norm", metrics.by_part("grad_norm") | {"all": metrics["grad_norm"]}),
        *curves("Learning rate", metrics.by_part("lr") or {"lr": metrics["lr"]}, from_zero=True),
    ]


def speed(metrics: Metrics) -> list[Markup]:
    waits = {label: metrics[name] for label, name in WAITS.items() if any(value for _, value in metrics[name])}
    return [
        *curves("Tokens a second", {"tokens/s": metrics["tokens_per_s"]}, from_zero=True),
        *curves("Utilisation of the matmul rate", {"utilisation": metrics["utilisation"]}, _percent, from_zero=True),
        *curves("Seconds of waiting in a step", waits, from_zero=True, always_legend=True),
    ]


def expert_curves(metrics: Metrics) -> list[Markup]:
    return [
        *curves("Busiest expert against the mean", {"busiest": metrics["busiest_expert"]}),
        *curves("Experts without a token", {"idle": metrics["idle_experts"]}, _percent, from_zero=True),
        *curves("Balance loss", {"balance loss": metrics["balance_loss"]}),
    ]


def data(overview: Mapping[str, Any]) -> list[Markup]:
    lengths = overview["lengths"]
    return [
        histogram("Samples by their tokens", lengths["samples"], lengths["width"]),
        element("figure", table((), _data_facts(overview["data"])), class_="double"),
    ]


def _data_facts(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The rows of the data's table, from a stored `Summary`."""
    yield "samples", f"{summary['samples']:,}"
    for path, share in summary["mixture"]:
        yield "drawn", f"{share:.1%} from {path}"
    yield "tokens", f"{summary['lengths']['total']:,}, of which {summary['supervised']:,} supervised"
    yield "tokens of a sample", _quantiles(summary["lengths"])
    for name, (kind, item_tokens) in summary["items"].items():
        yield f"encoders.{name}", counted(item_tokens["count"], NOUNS[kind])
        if item_tokens["count"]:
            yield "tokens of one", _quantiles(item_tokens)
    for name, video_tokens in summary.get("videos", {}).items():  # earlier releases stored none
        yield f"encoders.{name}", counted(video_tokens["count"], "video")
        yield "tokens of one", _quantiles(video_tokens)
    yield "truncated", f"{summary['truncated']:,}"
    yield "skipped", ", ".join(f"{count:,} × {reason}" for reason, count in summary["skipped"].items()) or "0"
    if "omissions" in summary:  # the runs of 0.1.0 have none
        yield from Omissions(**summary["omissions"]).lines()


def _quantiles(distribution: Mapping[str, int]) -> str:
    p95 = distribution["p95"] if "p95" in distribution else distribution["most_but_few"]  # its name in 0.1.0
    return "least {least:,}, median {median:,}, 95% up to {0:,}, most {most:,}".format(p95, **distribution)


def ranks(overview: Mapping[str, Any]) -> list[Markup]:
    rows = overview["holders"]  # of the table that `motley train` prints, by its columns' names
    ranks_by_part = [(row["hold"], parse_ranks(row["ranks"].split(","))) for row in rows]
    modules = table(list(rows[0]), (list(row.values()) for row in rows))
    return [maps.rank_map(overview["ranks"], ranks_by_part), figure("Modules", modules, wide=True)]

"""Pictures with a row for each layer, module or rank."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from motley.reports.charts import figure, picture, ticks
from motley.reports.markup import Markup, element

WIDTH, LABELS = 1180, 200
MOST_RANKS = 32  # in a timeline, evenly spread
COLOURS = {"forward": "c0", "backward": "c2", "encoders": "c1", "communication": "c3", "update": "c4", "wait": "idle"}


def _rows(title: str, labels: Sequence[str], height: int, shapes: list[Markup], marks: Mapping[float, str]) -> Markup:
    """`marks` are by their place along the rows, from 0 to 1."""
    names = []
    for row in range(0, len(labels), math.ceil(12 / height)):  # a label is 12 high
        shown = labels[row] if len(labels[row]) < 33 else f"{labels[row][:31]}…"
        names.append(element("text", element("title", labels[row]), shown, x=0, y=(row + 0.5) * height + 3))
    below = len(labels) * height + 14
    scale = [element("text", text, x=_x(place), y=below, text_anchor="middle") for place, text in marks.items()]
    return picture(title, WIDTH, below + 4, names, shapes, scale)


def _x(place: float) -> float:
    return round(LABELS + place * (WIDTH - LABELS - 24), 1)


def _bar(row: int, height: int, start: float, end: float, tip: str, colour: str, **more: object) -> Markup:
    size = {"width": max(_x(end) - _x(start) - 0.6, 0.3), "height": height - 1 - (height > 12)}
    return element("rect", element("title", tip), x=_x(start), y=row * height, class_=colour, **size, **more)


def _counted_marks(count: int) -> dict[float, str]:
    return {(at + 0.5) / count: f"{at:.0f}" for at in ticks(0, max(count - 1, 0.5), whole=True)}


def expert_map(step: int, tokens: Mapping[str, Sequence[int]]) -> Markup:
    title, height, shapes = f"Tokens of each expert in step {step:,}", 18 if len(tokens) < 16 else 9, []
    for row, (layer, counts) in enumerate(tokens.items()):
        for expert, count in enumerate(counts):
            ratio = count * len(counts) / (sum(counts) or 1)
            depth = 0.08 + 0.92 * min(abs(math.log2(ratio)) / 2, 1) if ratio else 1.0
            tip = f"layer {layer}, expert {expert}: {count:,} tokens, {ratio:.2f} × the mean"
            span = expert / len(counts), (expert + 1) / len(counts)
            shapes.append(_bar(row, height, *span, tip, "c1" if ratio > 1 else "c0", opacity=round(depth, 2)))
    marks = _counted_marks(max(map(len, tokens.values())))
    legend = {"below the mean; darkest at a quarter": "c0", "above it; darkest at four times": "c1"}
    return figure(title, _rows(title, [f"layer {layer}" for layer in tokens], height, shapes, marks), legend, True)


def rank_map(world: int, holders: Sequence[tuple[str, Sequence[int]]]) -> Markup:
    title, shapes = "Which ranks hold what", []
    for row, (name, ranks) in enumerate(holders):
        shapes.append(_bar(row, 20, 0, 1, name, "idle", opacity=0.25))
        # A bar for each rank; in a large job, for each run of neighbours.
        for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0] * (world > 64)):
            own = [rank for _, rank in run]
            colour = "c0" if name.startswith("llm") else "c1"
            shapes.append(_bar(row, 20, own[0] / world, (own[-1] + 1) / world, name, colour))
    return figure(title, _rows(title, [name for name, _ in holders], 20, shapes, _counted_marks(world)), wide=True)


def timeline(trace: Mapping[str, Any]) -> Markup:
    names, spans = {}, defaultdict(list)
    for event in trace["traceEvents"]:
        if event["ph"] == "X":
            spans[event["tid"]].append(event)
        elif event["name"] == "thread_name":
            names[event["tid"]] = event["args"]["name"]
    threads = sorted(names)[:: -(-len(names) // MOST_RANKS)]
    total = max((event["ts"] + event["dur"] for row in spans.values() for event in row), default=0) or 1
    shapes = []
    for row, thread in enumerate(threads):
        for event in (event for event in spans[thread] if event["dur"] > total / 4000):
            tip, start = f"{event['name']}: {event['dur'] / 1e3:,.1f} ms", event["ts"] / total
            shapes.append(_bar(row, 20, start, start + event["dur"] / total, tip, COLOURS[event["cat"]]))
    title = trace["otherData"]["title"] + f": {len(threads)} of {len(names):,} ranks" * (len(threads) < len(names))
    marks = {at * 1e3 / total: f"{at:,g} ms" for at in ticks(0, total / 1e3)}
    return figure(title, _rows(title, [names[thread] for thread in threads], 20, shapes, marks), COLOURS, wide=True)

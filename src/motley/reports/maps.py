"""Pictures with a row for each layer, module or rank."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from motley.recipe.ranks import consecutive_ranges
from motley.reports.charts import figure, picture, ticks
from motley.reports.markup import Markup, element

WIDTH = 1180
LABEL_WIDTH, LABEL_HEIGHT = 200, 12
LABEL_CHARACTERS = 32
ROW_HEIGHT = 20
MAX_TIMELINE_RANKS = 32  # of more, an even spread is shown
MAX_SEPARATE_RANKS = 64  # in a larger job, neighbouring ranks share a bar
SHORTEST_EVENT = 1 / 4000  # of the step; a shorter one would not be seen
COLOURS = {"forward": "c0", "backward": "c2", "encoders": "c1", "communication": "c3", "update": "c4", "wait": "idle"}


def expert_map(step: int, tokens: Mapping[str, Sequence[int]]) -> Markup:
    """A heat map of the experts' load. `tokens` has each expert's count, by layer."""
    title = f"Tokens of each expert in step {step:,}"
    height = 18 if len(tokens) < 16 else 9
    bars = []
    for row, (layer, counts) in enumerate(tokens.items()):
        for expert, count in enumerate(counts):
            ratio = count * len(counts) / (sum(counts) or 1)  # to the layer's mean
            tooltip = f"layer {layer}, expert {expert}: {count:,} tokens, {ratio:.2f} × the mean"
            start, end = expert / len(counts), (expert + 1) / len(counts)
            colour = "c1" if ratio > 1 else "c0"
            bars.append(_bar(row, height, start, end, tooltip, colour, opacity=_opacity(ratio)))
    labels = [f"layer {layer}" for layer in tokens]
    axis = _numbered_axis(max(map(len, tokens.values())))
    legend = {"below the mean; darkest at a quarter": "c0", "above it; darkest at four times": "c1"}
    return figure(title, _labelled_rows(title, labels, height, bars, axis), legend, wide=True)


def _opacity(ratio: float) -> float:
    """Faint for the mean load, and solid from a factor of four either way."""
    if not ratio:
        return 1.0
    return round(0.08 + 0.92 * min(abs(math.log2(ratio)) / 2, 1), 2)


def rank_map(world_size: int, ranks_by_part: Sequence[tuple[str, Sequence[int]]]) -> Markup:
    title = "Which ranks hold what"
    bars = []
    for row, (name, ranks) in enumerate(ranks_by_part):
        bars.append(_bar(row, ROW_HEIGHT, 0, 1, name, "idle", opacity=0.25))
        colour = "c0" if name.startswith("llm") else "c1"
        ranges = consecutive_ranges(ranks) if world_size > MAX_SEPARATE_RANKS else [(rank, rank) for rank in ranks]
        for first, last in ranges:
            bars.append(_bar(row, ROW_HEIGHT, first / world_size, (last + 1) / world_size, name, colour))
    labels = [name for name, _ in ranks_by_part]
    return figure(title, _labelled_rows(title, labels, ROW_HEIGHT, bars, _numbered_axis(world_size)), wide=True)


def timeline(trace: Mapping[str, Any]) -> Markup:
    """Draws a trace in Chrome's format, in which each rank is a thread and times are microseconds."""
    names = {}
    events = defaultdict(list)
    for event in trace["traceEvents"]:
        if event["ph"] == "X":  # an event with a duration
            events[event["tid"]].append(event)
        elif event["name"] == "thread_name":
            names[event["tid"]] = event["args"]["name"]
    stride = math.ceil(len(names) / MAX_TIMELINE_RANKS)
    threads = sorted(names)[::stride]
    total = max((event["ts"] + event["dur"] for row in events.values() for event in row), default=0) or 1
    bars = []
    for row, thread in enumerate(threads):
        for event in events[thread]:
            start, length = event["ts"] / total, event["dur"] / total
            if length > SHORTEST_EVENT:
                tooltip = f"{event['name']}: {event['dur'] / 1e3:,.1f} ms"
                bars.append(_bar(row, ROW_HEIGHT, start, start + length, tooltip, COLOURS[event["cat"]]))
    title = trace["otherData"]["title"]
    if len(threads) < len(names):
        title += f": {len(threads)} of {len(names):,} ranks"
    labels = [names[thread] for thread in threads]
    axis = {milliseconds * 1e3 / total: f"{milliseconds:,g} ms" for milliseconds in ticks(0, total / 1e3)}
    return figure(title, _labelled_rows(title, labels, ROW_HEIGHT, bars, axis), COLOURS, wide=True)


def _labelled_rows(
    title: str, labels: Sequence[str], height: int, bars: list[Markup], axis: Mapping[float, str]
) -> Markup:
    """Puts labels to the left of the rows, and the `axis` below them. Its texts are by their place, from 0 to 1."""
    names = []
    for row in range(0, len(labels), math.ceil(LABEL_HEIGHT / height)):
        label = labels[row]
        shown = label if len(label) <= LABEL_CHARACTERS else f"{label[: LABEL_CHARACTERS - 1]}…"
        names.append(element("text", element("title", label), shown, x=0, y=(row + 0.5) * height + 3))
    axis_y = len(labels) * height + 14
    marks = [element("text", text, x=_x(place), y=axis_y, text_anchor="middle") for place, text in axis.items()]
    return picture(title, WIDTH, axis_y + 4, names, bars, marks)


def _x(place: float) -> float:
    """The coordinate of a place along the rows, from 0 to 1."""
    return round(LABEL_WIDTH + place * (WIDTH - LABEL_WIDTH - 24), 1)


def _bar(row: int, height: int, start: float, end: float, tooltip: str, colour: str, **more: object) -> Markup:
    gap = 2 if height > LABEL_HEIGHT else 1
    size = {"width": max(_x(end) - _x(start) - 0.6, 0.3), "height": height - gap}
    return element("rect", element("title", tooltip), x=_x(start), y=row * height, class_=colour, **size, **more)


def _numbered_axis(count: int) -> dict[float, str]:
    """An axis for so many cells, numbered from 0."""
    return {(number + 0.5) / count: f"{number:.0f}" for number in ticks(0, max(count - 1, 0.5), whole=True)}

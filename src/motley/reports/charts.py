"""Curves and bars."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from motley.reports.markup import Markup, element, short

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 380, 200, 48, 14, 10, 24
POINTS = 300  # of a curve; more steps are drawn as the mean and range of their runs
DOTS = 30  # a curve with no more points has a dot on each
Series = Sequence[tuple[float, float]]
Scale = Callable[[float], float]


def figure(title: str, picture: Markup, legend: Mapping[str, str] | None = None, wide: bool = False) -> Markup:
    """`legend` gives each name the class of its colour."""
    keys = [element("span", element("i", class_=colour), name) for name, colour in (legend or {}).items()]
    caption = element("figcaption", element("b", title), keys)
    return element("figure", caption, picture, class_="wide" if wide else "")


def picture(label: str, width: float, height: float, *shapes: object) -> Markup:
    return element("svg", *shapes, viewBox=f"0 0 {width} {height}", role="img", aria_label=label)


def ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """About five round values between the two."""
    rough = (high - low) / 6.5
    unit = 10.0 ** math.floor(math.log10(rough))
    step = max(next(unit * n for n in (1, 2, 5, 10) if unit * n >= rough), whole)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


def _axes(
    xs: tuple[float, float], ys: tuple[float, float], label: Callable[[float], str], log: bool = False
) -> tuple[Scale, Scale, list[Markup]]:
    (x0, x1), (y0, y1) = xs, map(math.log10, ys) if log else ys
    margin = 0.06 * (y1 - y0) if y1 - y0 > 1e-9 * abs(y1) else 0.1 * abs(y1) or 1
    x0, x1 = (x0 - 1, x1 + 1) if x0 == x1 else (x0, x1)
    y0, y1 = y0 - margin * (log or y0 != 0), y1 + margin

    def x(value: float) -> float:
        return round(LEFT + (value - x0) / (x1 - x0) * (WIDTH - LEFT - RIGHT), 1)

    def y(value: float) -> float:
        level = math.log10(value) if log else value
        return round(HEIGHT - BOTTOM - (level - y0) / (y1 - y0) * (HEIGHT - TOP - BOTTOM), 1)

    shapes = []
    for level in [10.0**power for power in ticks(y0, y1, whole=True)] if log else ticks(y0, y1):
        shapes.append(element("line", x1=LEFT, x2=WIDTH - RIGHT, y1=y(level), y2=y(level), class_="grid"))
        shapes.append(element("text", label(level), x=LEFT - 6, y=y(level) + 4, text_anchor="end"))
    marks = ticks(x0, x1, whole=True)
    return x, y, shapes + [element("text", short(at), x=x(at), y=HEIGHT - 6, text_anchor="middle") for at in marks]


def curves(
    title: str,
    series: Mapping[str, Series],
    label: Callable[[float], str] = short,
    zero: bool = False,
    named: bool = False,
) -> list[Markup]:
    """One figure, or none without values. Those that span two powers of ten get a logarithmic axis, unless `zero`."""
    arrays = {name: np.array(points, dtype=float) for name, points in series.items() if points}
    if not arrays:
        return []
    every = np.concatenate(list(arrays.values()))
    low, high = every[:, 1].min(), every[:, 1].max()
    log = not zero and 0 < low < high / 100
    x, y, shapes = _axes((every[:, 0].min(), every[:, 0].max()), (min(low, 0) if zero else low, high), label, log)
    colours = {name: f"c{number % 6}" for number, name in enumerate(arrays)}
    for name, points in arrays.items():
        runs = np.array_split(points, min(len(points), POINTS))
        means = [run.mean(axis=0) for run in runs]
        line = [element("polyline", points=" ".join(f"{x(step)},{y(value)}" for step, value in means))]
        if len(points) > POINTS:
            lows, highs = ([f"{x(run[:, 0].mean())},{y(end(run[:, 1]))}" for run in runs] for end in (np.min, np.max))
            line.insert(0, element("polygon", points=" ".join(lows + highs[::-1])))
        for step, value in means if len(points) <= DOTS else ():
            tip = element("title", f"{name}, step {step:.0f}: {label(value)}")
            line.append(element("circle", tip, cx=x(step), cy=y(value), r=2.5))
        tip = element("title", f"{name}: {label(points[-1, 1])} at last")
        shapes.append(element("g", tip, line, class_=colours[name]))
    return [figure(title, picture(title, WIDTH, HEIGHT, shapes), colours if len(series) > 1 or named else None)]


def histogram(title: str, counts: Sequence[int], width: int) -> Markup:
    x, y, shapes = _axes((0, len(counts) * width), (0, max(counts)), short)
    for at, count in enumerate(counts):
        tip = element("title", f"{at * width:,} to {(at + 1) * width - 1:,}: {count:,}")
        size = {"width": max(x(width) - x(0) - 1, 1.0), "height": y(0) - y(count)}
        shapes.append(element("rect", tip, x=x(at * width), y=y(count), class_="c0", **size))
    return figure(title, picture(title, WIDTH, HEIGHT, shapes))

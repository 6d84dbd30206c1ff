"""Line charts and histograms, in SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from motley.reports.markup import Markup, element, short

WIDTH, HEIGHT = 380, 200
LEFT, RIGHT, TOP, BOTTOM = 48, 14, 10, 24  # the margins
MAX_POINTS = 300  # of a curve; more steps are put into bins, and drawn as each bin's mean and range
MAX_DOTS = 30  # a curve with no more points has a dot on each
PALETTE_SIZE = 6  # style.css has the colours c0 to c5
Series = Sequence[tuple[float, float]]  # steps and values
Label = Callable[[float], str]


def figure(title: str, picture: Markup, legend: Mapping[str, str] | None = None, wide: bool = False) -> Markup:
    """A picture with its caption. `legend` gives each name the CSS class of its colour."""
    keys = [element("span", element("i", class_=colour), name) for name, colour in (legend or {}).items()]
    caption = element("figcaption", element("b", title), keys)
    return element("figure", caption, picture, class_="wide" if wide else "")


def picture(label: str, width: float, height: float, *shapes: object) -> Markup:
    return element("svg", *shapes, viewBox=f"0 0 {width} {height}", role="img", aria_label=label)


def ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """About five round values between the two. With `whole`, they are integers."""
    rough_step = (high - low) / 6.5
    unit = 10.0 ** math.floor(math.log10(rough_step))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough_step)
    if whole:
        step = max(step, 1)
    return [number * step for number in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


@dataclass(frozen=True)
class _Axes:
    """Maps a chart's values to the picture's coordinates."""

    x_low: float
    x_high: float
    y_low: float  # on a logarithmic axis, this and the next are powers of ten
    y_high: float
    log: bool

    @staticmethod
    def around(x_range: tuple[float, float], y_range: tuple[float, float], log: bool = False) -> "_Axes":
        """Axes that hold these ranges, with a margin above and below. A linear axis from 0 has none below."""
        x_low, x_high = x_range
        if x_low == x_high:
            x_low, x_high = x_low - 1, x_high + 1
        y_low, y_high = map(math.log10, y_range) if log else y_range
        is_flat = y_high - y_low <= 1e-9 * abs(y_high)
        margin = (0.1 * abs(y_high) or 1) if is_flat else 0.06 * (y_high - y_low)
        if log or y_low != 0:
            y_low -= margin
        return _Axes(x_low, x_high, y_low, y_high + margin, log)

    def x(self, value: float) -> float:
        share = (value - self.x_low) / (self.x_high - self.x_low)
        return round(LEFT + share * (WIDTH - LEFT - RIGHT), 1)

    def y(self, value: float) -> float:
        level = math.log10(value) if self.log else value
        share = (level - self.y_low) / (self.y_high - self.y_low)
        return round(HEIGHT - BOTTOM - share * (HEIGHT - TOP - BOTTOM), 1)

    def point(self, x: float, y: float) -> str:
        return f"{self.x(x)},{self.y(y)}"

    def grid(self, label: Label) -> list[Markup]:
        """The horizontal lines, and the labels of both axes."""
        levels = ticks(self.y_low, self.y_high, whole=self.log)
        if self.log:
            levels = [10.0**power for power in levels]
        shapes = []
        for level in levels:
            y = self.y(level)
            shapes.append(element("line", x1=LEFT, x2=WIDTH - RIGHT, y1=y, y2=y, class_="grid"))
            shapes.append(element("text", label(level), x=LEFT - 6, y=y + 4, text_anchor="end"))
        for tick in ticks(self.x_low, self.x_high, whole=True):
            shapes.append(element("text", short(tick), x=self.x(tick), y=HEIGHT - 6, text_anchor="middle"))
        return shapes


def curves(
    title: str, series: Mapping[str, Series], label: Label = short, from_zero: bool = False, always_legend: bool = False
) -> list[Markup]:
    """One figure with a curve for each series, or no figure if there are no values.

    Values that span two powers of ten get a logarithmic axis, unless it is to begin `from_zero`.
    """
    arrays = {name: np.array(points, dtype=float) for name, points in series.items() if points}
    if not arrays:
        return []
    steps, values = np.concatenate(list(arrays.values())).T
    low = min(values.min(), 0) if from_zero else values.min()
    high = values.max()
    axes = _Axes.around((steps.min(), steps.max()), (low, high), log=0 < low < high / 100)
    colours = {name: f"c{number % PALETTE_SIZE}" for number, name in enumerate(arrays)}
    lines = [_curve(name, points, colours[name], axes, label) for name, points in arrays.items()]
    legend = colours if len(series) > 1 or always_legend else None
    return [figure(title, picture(title, WIDTH, HEIGHT, axes.grid(label), lines), legend)]


def _curve(name: str, points: np.ndarray, colour: str, axes: _Axes, label: Label) -> Markup:
    """`points` is [steps, 2]: a step and its value. A `title` element is a tooltip."""
    bins = np.array_split(points, min(len(points), MAX_POINTS))
    means = [in_bin.mean(axis=0) for in_bin in bins]
    shapes = [element("title", f"{name}: {label(points[-1, 1])} at last")]
    if len(points) > MAX_POINTS:
        lows = [axes.point(in_bin[:, 0].mean(), in_bin[:, 1].min()) for in_bin in bins]
        highs = [axes.point(in_bin[:, 0].mean(), in_bin[:, 1].max()) for in_bin in bins]
        shapes.append(element("polygon", points=" ".join(lows + highs[::-1])))
    shapes.append(element("polyline", points=" ".join(axes.point(step, value) for step, value in means)))
    if len(points) <= MAX_DOTS:
        for step, value in means:
            tooltip = element("title", f"{name}, step {step:.0f}: {label(value)}")
            shapes.append(element("circle", tooltip, cx=axes.x(step), cy=axes.y(value), r=2.5))
    return element("g", shapes, class_=colour)


def histogram(title: str, counts: Sequence[int], bin_width: int) -> Markup:
    axes = _Axes.around((0, len(counts) * bin_width), (0, max(counts)))
    bar_width = max(axes.x(bin_width) - axes.x(0) - 1, 1.0)
    shapes = axes.grid(short)
    for number, count in enumerate(counts):
        start = number * bin_width
        tooltip = element("title", f"{start:,} to {start + bin_width - 1:,}: {count:,}")
        size = {"width": bar_width, "height": axes.y(0) - axes.y(count)}
        shapes.append(element("rect", tooltip, x=axes.x(start), y=axes.y(count), class_="c0", **size))
    return figure(title, picture(title, WIDTH, HEIGHT, shapes))

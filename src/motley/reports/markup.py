"""HTML and SVG elements. Any plain string that goes into one is escaped, so users' text stays text."""

import re
from collections.abc import Iterable, Sequence
from html import escape


class Markup(str):
    """Text that is markup already, and is not escaped again."""


def element(name: str, *children: object, **attributes: object) -> Markup:
    """A child may be a list of children. `class_` is written `class`, and `text_anchor` as `text-anchor`."""
    written = "".join(_attribute(key, value) for key, value in attributes.items())
    return Markup(f"<{name}{written}>{joined(children)}</{name}>")


def void_element(name: str, **attributes: object) -> Markup:
    """One that has no children and no end tag, such as `img`."""
    return Markup(element(name, **attributes).removesuffix(f"</{name}>"))


def _attribute(key: str, value: object) -> str:
    name = key.rstrip("_").replace("_", "-")
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return f' {name}="{escape(text)}"'


def joined(children: Iterable[object]) -> Markup:
    return Markup("".join(map(_written, children)))


def _written(child: object) -> str:
    if isinstance(child, list):
        return joined(child)
    return child if isinstance(child, Markup) else escape(str(child))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    head = [element("tr", [element("th", name) for name in header])] if header else []
    return element("table", head, [element("tr", [element("td", cell) for cell in row]) for row in rows])


def short(number: float) -> str:
    """A number in a few characters: `12.3K`, `0.125`, `4.5e-4`."""
    if 0 < abs(number) < 0.01:
        return re.sub(r"\.?0*e-0?", "e-", f"{number:.2e}")
    for least, size, unit in ((1e9, 1e9, "B"), (1e6, 1e6, "M"), (1e4, 1e3, "K")):
        if abs(number) >= least:
            return f"{number / size:.4g}{unit}"
    return f"{number:.4g}"

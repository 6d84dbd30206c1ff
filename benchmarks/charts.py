"""The pictures in the docs, from what `speed.py` or `fp8_curve.py` has printed."""

import argparse
import json
from pathlib import Path

from motley.reports import charts
from motley.reports.markup import Markup, element

STYLE = Markup((Path(charts.__file__).parent / "style.css").read_text())
NAMES = {"dense": "Dense with images", "dense-fp8": "The same in fp8", "moe": "Experts", "vlm": "Qwen3-VL-2B"}
NAMES |= {"hybrid-8192": "Hybrid, 8K", "hybrid-32768": "Hybrid, 32K", "qwen3.5-2b": "Qwen3.5-2B"}
WORKLOAD_OF_PEER = {"vlm": "vlm", "qwen3.5": "qwen3.5-2b", "trl": None, "unsloth": None}  # the bars are of transformers


def drawing(width: int, height: int, *shapes: object) -> str:
    frame = element("style", STYLE), element("rect", width=width, height=height, style="fill: var(--card)")
    size = {"viewBox": f"0 0 {width} {height}", "font_family": "sans-serif"}
    return element("svg", *frame, *shapes, xmlns="http://www.w3.org/2000/svg", **size) + "\n"


def loss_curves(losses: dict[str, list[float]]) -> str:
    (figure,) = charts.curves("Loss", {name: list(enumerate(own, 1)) for name, own in losses.items()})
    inside = Markup(figure[figure.index(">", figure.index("<svg")) + 1 : figure.index("</svg>")])
    keys = [
        element("text", name, x=330, y=24 + 14 * at, class_=f"c{at}", style="fill: currentColor")
        for at, name in enumerate(losses)
    ]
    return drawing(charts.WIDTH, charts.HEIGHT, inside, keys)


def workload_of(peer: dict[str, object]) -> str | None:
    if "experts" in peer:
        return "moe"
    if "tokens" in peer:
        return f"hybrid-{peer['tokens']}"
    return WORKLOAD_OF_PEER.get(str(peer["peer"]), "dense")


def speed_bars(lines: list[dict[str, object]]) -> str:
    """Each workload whose peer ran too."""
    peers = {workload_of(own): own for own in lines if not own.keys() & {"trainer", "scan", "tower", "rule"}}
    mine = {own["workload"]: own for own in lines if "trainer" in own}
    pairs = [
        (label, mine[name], peers[key])
        for name, label in NAMES.items()
        if (key := name.removesuffix("-fp8")) in peers and name in mine
    ]
    shapes, scale = [], 380 / max(own["tokens_per_s"] for _, own, _ in pairs)
    for row, (label, own, peer) in enumerate(pairs):
        top, ratio = 12 + 46 * row, own["tokens_per_s"] / peer["tokens_per_s"]
        shapes.append(element("text", label, x=10, y=top + 20))
        bars = (own, "c0", f"Motley, {ratio:.2f} ×"), (peer, "idle", "transformers, tuned")
        for at, (line, colour, name) in enumerate(bars):
            length = scale * line["tokens_per_s"]
            shapes.append(element("rect", x=125, y=top + 17 * at, width=length, height=15, class_=colour))
            shapes.append(element("text", f"{line['tokens_per_s']:,}  {name}", x=131 + length, y=top + 17 * at + 12))
    return drawing(680, 12 + 46 * len(pairs), shapes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("printed", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    lines = [json.loads(line) for line in args.printed.read_text().splitlines() if line.startswith("{")]
    args.picture.write_text(loss_curves(lines[0]) if "fp8" in lines[0] else speed_bars(lines))


if __name__ == "__main__":
    main()

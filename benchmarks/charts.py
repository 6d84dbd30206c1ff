"""The pictures in the docs, from what `speed.py` and `one_card.py`, or `fp8_curve.py` has printed."""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

from motley.reports import charts
from motley.reports.markup import Markup, element

STYLE = Markup((Path(charts.__file__).parent / "style.css").read_text())
TUNED = "transformers, tuned"
Line = dict[str, Any]


class Row(NamedTuple):
    label: str
    workload: str  # or the case, in `one_card.py`
    peer: Line  # what its peer's lines have
    peer_name: str = TUNED


ROWS = [
    Row("Dense with images", "dense", {"peer": "compiled"}),
    Row("The same in fp8", "dense-fp8", {"peer": "compiled"}, f"{TUNED}, in bf16"),
    Row("Experts", "moe", {"peer": "moe"}),
    Row("Hybrid, 8K", "hybrid-8192", {"peer": "hybrid", "tokens": 8192}),
    Row("Hybrid, 32K", "hybrid-32768", {"peer": "hybrid", "tokens": 32768}),
    Row("Qwen3-VL-2B", "vlm", {"peer": "vlm"}),
    Row("Qwen3.5-2B", "qwen3.5-2b", {"peer": "qwen3.5"}),
    Row("Qwen3.5-9B, LoRA", "qwen3.5-9b-lora", {"peer": "unsloth", "case": None}, "Unsloth"),
    Row("7B, LoRA", "plain", {"peer": "unsloth", "case": "plain"}, "Unsloth"),
    Row("7B, LoRA on nf4", "nf4", {"peer": "unsloth", "case": "nf4"}, "Unsloth"),
]
LONGEST_BAR = 340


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


def speed_bars(lines: list[Line]) -> str:
    """Each workload whose peer ran too, on a scale of its own."""
    ours = {line.get("workload") or line["case"]: line for line in lines if "trainer" in line}
    shapes, top = [], 12
    for row in ROWS:
        peers = [line for line in lines if all(line.get(key) == value for key, value in row.peer.items())]
        if not peers or row.workload not in ours:
            continue
        our_rate = ours[row.workload]["tokens_per_s"]
        peer_rate = max(peer["tokens_per_s"] for peer in peers)
        shapes.append(element("text", row.label, x=10, y=top + 20))
        bars = (our_rate, "c0", f"Motley, {our_rate / peer_rate:.2f} ×"), (peer_rate, "idle", row.peer_name)
        for at, (rate, colour, name) in enumerate(bars):
            length = round(LONGEST_BAR * rate / max(our_rate, peer_rate))
            shapes.append(element("rect", x=125, y=top + 17 * at, width=length, height=15, class_=colour))
            shapes.append(element("text", f"{rate:,}  {name}", x=131 + length, y=top + 17 * at + 12))
        top += 46
    return drawing(680, top, shapes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("printed", type=Path, nargs="+")
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    printed = [line for file in args.printed for line in file.read_text().splitlines()]
    lines = [json.loads(line) for line in printed if line.startswith("{")]
    args.picture.write_text(loss_curves(lines[0]) if "fp8" in lines[0] else speed_bars(lines))


if __name__ == "__main__":
    main()

"""The section on held-out data: the scores that `motley eval` has stored, and some samples with their answers."""

from collections.abc import Iterator, Mapping
from typing import Any

from motley.engine.logging.scores import score_table
from motley.reports.charts import figure
from motley.reports.markup import Markup, element, joined, table, void_element


def held_out(stored: Mapping[str, Any]) -> list[Markup]:
    scores = joined([table(*score_table(stored["scores"])), element("p", "; ".join(stored["conditions"]))])
    return [figure(f"Scores of step {stored['step']}", scores, wide=True), *map(_card, stored["samples"])]


def _card(sample: Mapping[str, Any]) -> Markup:
    verdict = "right" if sample["correct"] else "wrong"
    caption = element("figcaption", element("b", verdict, class_=verdict), element("span", sample["place"]))
    pictures = [
        void_element("img", src=f"data:image/jpeg;base64,{picture}", alt="An image of this sample")
        for picture in sample["pictures"]
    ]
    return element("figure", caption, pictures, table((), _texts(sample)), class_="sample")


def _texts(sample: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "prompt", sample["prompt"]
    if len(sample["media"]) > len(sample["pictures"]):
        yield "media", "\n".join(sample["media"])
    yield "expected", sample["expected"]
    yield "given", f"{sample['prediction']} […]" if sample["cut"] else sample["prediction"]
    if "before" in sample:
        yield "before", sample["before"]

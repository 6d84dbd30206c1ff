"""`scores/step-N.json`: what `motley eval` last found for a checkpoint, for the report and the model card."""

import base64
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from motley import durable
from motley.data.media.images import read_image
from motley.data.media.modalities import MODALITIES
from motley.data.media.modality import IMAGE, VIDEO
from motley.data.problems import BadSample
from motley.data.sample import Item, Sample
from motley.engine.logging.metrics import SCORES, step_file_name

KEPT_SAMPLES = 12
KEPT_RIGHT = 4  # of those; more only if there are too few wrong ones
KEPT_PICTURES = 4  # of a sample
PICTURE_SIDE = 256  # pixels
TEXT_CHARACTERS = 1500
SCORE_LABELS = {
    "loss": "loss",
    "exact_match": "exact match",
    "shuffled_exact_match": "exact match, with media shuffled",
    "word_error_rate": "word error rate",
    "shuffled_word_error_rate": "word error rate, with media shuffled",
}


def scores_file(run: Path, step: int) -> Path:
    return run / SCORES / step_file_name(step)


def write_scores(
    run: Path,
    step: int,
    scores: dict[str, Any],
    conditions: list[str],
    answered: Sequence[tuple[dict[str, Any], Sample]],
) -> None:
    """`conditions` say how the scores were had, without any path. `answered` has rows' lines, each with its prompt."""
    samples = [_kept(line, prompt) for line, prompt in _chosen(answered)]
    file = scores_file(run, step)
    file.parent.mkdir(exist_ok=True)
    durable.replace(file, json.dumps({"step": step, "conditions": conditions, "scores": scores, "samples": samples}))


def score_table(scores: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The header and the rows of a table of stored scores, with those before training if there are any."""
    columns = {"before": scores["before"], "after": scores} if scores.get("before") else {"score": scores}
    rows = []
    for name, label in SCORE_LABELS.items():
        if scores[name] is not None:
            form = "{:.4f}" if name == "loss" else "{:.1%}"
            rows.append([label, *(form.format(column[name]) for column in columns.values())])
    return ["", *columns], rows


def _chosen(answered: Sequence[tuple[dict[str, Any], Sample]]) -> list[tuple[dict[str, Any], Sample]]:
    """Wrong answers first, since they have the most to tell."""
    wrong = [(line, prompt) for line, prompt in answered if not line["correct"]]
    right = [(line, prompt) for line, prompt in answered if line["correct"]]
    return [*wrong[: KEPT_SAMPLES - min(len(right), KEPT_RIGHT)], *right][:KEPT_SAMPLES]


def _kept(line: dict[str, Any], prompt: Sample) -> dict[str, Any]:
    shortened = {name: _shortened(value) if isinstance(value, str) else value for name, value in line.items()}
    return shortened | {"pictures": list(_pictures(prompt))}


def _shortened(text: str) -> str:
    half = TEXT_CHARACTERS // 2
    return text if len(text) <= TEXT_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


def _pictures(prompt: Sample) -> Iterator[str]:
    """Small JPEGs in base64: of each image, and of each video's first frame."""
    visible = [items[0] for items in prompt.media() if items[0].kind in (IMAGE, VIDEO)]
    for item in visible[:KEPT_PICTURES]:
        with suppress(BadSample):  # its file has changed in the meantime
            picture = _decoded(item)
            picture.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
            encoded = io.BytesIO()
            picture.save(encoded, "JPEG", quality=85)
            yield base64.b64encode(encoded.getvalue()).decode()


def _decoded(item: Item) -> Image.Image:
    if item.kind == IMAGE:
        return read_image(item.location)
    return next(MODALITIES[VIDEO].decode_frames(item.location, item.header, item.frames[:1] or [0]))

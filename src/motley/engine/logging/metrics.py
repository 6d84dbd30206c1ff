"""`metrics.jsonl` and `skipped.jsonl`, with copies for TensorBoard and Weights & Biases."""

import json
import math
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from motley import durable
from motley.errors import MotleyError, first_line
from motley.recipe import Recipe, Train
from motley.recipe.files import as_plain

METRICS = "metrics.jsonl"
SKIPPED = "skipped.jsonl"
WANDB_ID = "wandb.id"
EXPERTS, OVERVIEW, TRACES = "experts.json", "overview.json", "traces"  # what else a report is made from


def read_metrics(run: Path) -> list[dict[str, Any]]:
    return read_log(run / METRICS)


def held_out_losses(run: Path) -> dict[int, float]:
    """By step."""
    records = read_log(run / METRICS, holding=b'"eval_loss"')
    return {record["step"]: record["eval_loss"] for record in records if record.get("eval_loss") is not None}


def read_log(file: Path, holding: bytes = b"") -> list[dict[str, Any]]:
    """All whole lines. A crash can leave half of one, and a power cut anything, after the last checkpoint's."""
    records = []
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValueError):
            if holding in line:
                records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and "step" in record]


def sync_logs(run: Path) -> None:
    for file in (run / METRICS, run / SKIPPED):
        if file.exists():
            durable.sync(file)


def _lines(records: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def _for_json(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


class MetricsLog:
    def __init__(self, run: Path, step: int, recipe: Recipe, never_used: Iterable[tuple[str, str]] = ()) -> None:
        """Lines after `step` are dropped: those steps are about to run again. `never_used` are places and reasons."""
        self.file, self.skipped = run / METRICS, run / SKIPPED
        durable.replace(self.file, _lines(line for line in read_metrics(run) if line["step"] <= step))
        skipped = [{"step": 0, "place": place, "reason": reason} for place, reason in never_used]
        skipped += [line for line in read_log(self.skipped) if 0 < line["step"] <= step]
        if skipped or self.skipped.exists():
            durable.replace(self.skipped, _lines(skipped))
        self.tensorboard = None
        if recipe.train.tensorboard:
            from torch.utils.tensorboard import SummaryWriter  # slow to import

            self.tensorboard = SummaryWriter(run / "tensorboard", purge_step=step + 1)
        self.wandb = _wandb_run(run, recipe, fresh=step == 0) if recipe.train.wandb else None

    def write(self, metrics: Mapping[str, Any]) -> None:
        line = _for_json(metrics)
        with self.file.open("a", encoding="utf-8") as file:
            file.write(_lines([line]))
        self._send(line)

    def amend(self, metrics: Mapping[str, Any]) -> None:
        """Adds to the line of a step that is written already."""
        added = _for_json(metrics)
        lines = (line | added if line["step"] == added["step"] else line for line in read_log(self.file))
        durable.replace(self.file, _lines(lines))
        self._send(added)

    def _send(self, line: Mapping[str, Any]) -> None:
        if self.tensorboard:
            for name, value in line.items():
                if name != "step" and value is not None:
                    self.tensorboard.add_scalar(name, value, line["step"])
        if self.wandb:
            self.wandb.log({name: float(value) for name, value in line.items() if value is not None})

    def list_bad(self, step: int, sample: int, place: str, reason: str) -> None:
        with self.skipped.open("a", encoding="utf-8") as file:
            file.write(_lines([{"step": step, "sample": sample, "place": place, "reason": reason}]))

    def close(self) -> None:
        if self.tensorboard:
            self.tensorboard.close()
        if self.wandb:
            self.wandb.finish()


def check_wandb(settings: Train) -> None:
    if settings.wandb and find_spec("wandb") is None:
        raise MotleyError("train.wandb: needs the wandb package; install Motley with its extra, as `.[wandb]`")


def _wandb_run(run: Path, recipe: Recipe, fresh: bool) -> Any:
    """A resumed run goes on under its name. Its steps are a metric, since they may go back to a checkpoint's."""
    import wandb  # optional

    if fresh or not (run / WANDB_ID).exists():
        durable.replace(run / WANDB_ID, uuid.uuid4().hex[:16])
    entity, _, project = (recipe.train.wandb or "").rpartition("/")
    names: dict[str, Any] = {
        "entity": entity or None,
        "project": project,
        "name": run.name,
        "id": (run / WANDB_ID).read_text(),
    }
    try:
        logged = wandb.init(**names, dir=run, config=as_plain(recipe), resume="allow")
    except wandb.Error as error:
        raise MotleyError(f"train.wandb: {first_line(error)} (WANDB_MODE=offline needs no account)") from None
    logged.define_metric("*", step_metric="step")
    return logged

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
# What else of a run's folder a report is made from.
EXPERTS = "experts.json"
OVERVIEW = "overview.json"
TRACES = "traces"
SCORES = "scores"


def step_file_name(step: int) -> str:
    """Of a step's file under `TRACES` or `SCORES`."""
    return f"step-{step:08}.json"


def read_metrics(run: Path) -> list[dict[str, Any]]:
    return read_log(run / METRICS)


def held_out_losses(run: Path) -> dict[int, float]:
    """The held-out loss of each step that was evaluated. One that is not finite is NaN."""
    records = read_log(run / METRICS, containing=b'"eval_loss"')
    return {record["step"]: math.nan if record["eval_loss"] is None else record["eval_loss"] for record in records}


def read_log(file: Path, containing: bytes = b"") -> list[dict[str, Any]]:
    """A log's whole lines. After the last checkpoint's, a crash can leave half of one, and a power cut anything.

    Only lines `containing` these bytes are parsed.
    """
    if not file.exists():
        return []
    records = []
    for line in file.read_bytes().splitlines():
        if containing in line:
            with suppress(ValueError):
                records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and "step" in record]


def sync_logs(run: Path) -> None:
    """Puts the logs on the disk, so that no checkpoint outlives the lines of its steps."""
    for file in (run / METRICS, run / SKIPPED):
        if file.exists():
            durable.sync(file)


def _json_lines(records: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def _append(file: Path, record: Mapping[str, Any]) -> None:
    with file.open("a", encoding="utf-8") as stream:
        stream.write(_json_lines([record]))


def _finite_or_none(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has neither NaN nor infinity."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


class MetricsLog:
    """The writer of a run's logs. Only the first rank has one."""

    def __init__(
        self, run: Path, step: int, recipe: Recipe, skipped_at_indexing: Iterable[tuple[str, str]] = ()
    ) -> None:
        """Drops the lines after `step`, whose steps are about to run again. A skipped row is a place and a reason."""
        self.metrics_file = run / METRICS
        self.skipped_file = run / SKIPPED
        durable.replace(self.metrics_file, _json_lines(line for line in read_metrics(run) if line["step"] <= step))

        skipped = [{"step": 0, "place": place, "reason": reason} for place, reason in skipped_at_indexing]
        skipped += [line for line in read_log(self.skipped_file) if 0 < line["step"] <= step]
        if skipped or self.skipped_file.exists():
            durable.replace(self.skipped_file, _json_lines(skipped))

        self.tensorboard = None
        if recipe.train.tensorboard:
            from torch.utils.tensorboard import SummaryWriter  # slow to import

            self.tensorboard = SummaryWriter(run / "tensorboard", purge_step=step + 1)
        self.wandb = _wandb_run(run, recipe, fresh=step == 0) if recipe.train.wandb else None

    def write(self, metrics: Mapping[str, Any]) -> None:
        line = _finite_or_none(metrics)
        _append(self.metrics_file, line)
        self._send_to_dashboards(line)

    def amend(self, metrics: Mapping[str, Any]) -> None:
        """Adds to the line of a step that is written already."""
        added = _finite_or_none(metrics)
        lines = read_log(self.metrics_file)
        for line in lines:
            if line["step"] == added["step"]:
                line.update(added)
        durable.replace(self.metrics_file, _json_lines(lines))
        self._send_to_dashboards(added)

    def _send_to_dashboards(self, line: Mapping[str, Any]) -> None:
        finite = {name: value for name, value in line.items() if value is not None}
        if self.tensorboard:
            for name, value in finite.items():
                if name != "step":
                    self.tensorboard.add_scalar(name, value, line["step"])
        if self.wandb:
            self.wandb.log({name: float(value) for name, value in finite.items()})

    def list_bad(self, step: int, sample: int, place: str, reason: str) -> None:
        """Adds a sample whose media failed in this step to `skipped.jsonl`."""
        _append(self.skipped_file, {"step": step, "sample": sample, "place": place, "reason": reason})

    def close(self) -> None:
        if self.tensorboard:
            self.tensorboard.close()
        if self.wandb:
            self.wandb.finish()


def check_wandb(settings: Train) -> None:
    if settings.wandb and find_spec("wandb") is None:
        raise MotleyError("train.wandb: needs the wandb package; install Motley with its extra, as `.[wandb]`")


def _wandb_run(run: Path, recipe: Recipe, fresh: bool) -> Any:
    """Opens the run on Weights & Biases. Unless it is `fresh`, it goes on under the id that it had."""
    import wandb  # optional

    id_file = run / WANDB_ID
    if fresh or not id_file.exists():
        durable.replace(id_file, uuid.uuid4().hex[:16])
    entity, _, project = (recipe.train.wandb or "").rpartition("/")
    try:
        wandb_run = wandb.init(
            entity=entity or None,
            project=project,
            name=run.name,
            id=id_file.read_text(),
            dir=run,
            config=as_plain(recipe),
            resume="allow",
        )
    except wandb.Error as error:
        raise MotleyError(f"train.wandb: {first_line(error)} (WANDB_MODE=offline needs no account)") from None
    # Its own steps can only rise, but a resumed run's go back to a checkpoint's. So the step is logged as a metric.
    wandb_run.define_metric("*", step_metric="step")
    return wandb_run

"""`metrics.jsonl` and TensorBoard."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

METRICS = "metrics.jsonl"


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """All whole lines."""
    file = run / METRICS
    lines = file.read_text(encoding="utf-8").splitlines(keepends=True) if file.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}\n")]


class MetricsLog:
    def __init__(self, run: Path, step: int, tensorboard: bool) -> None:
        """Lines after `step` are dropped: those steps are about to run again."""
        self.file, draft = run / METRICS, run / f".{METRICS}.draft"
        kept = (json.dumps(line) + "\n" for line in read_metrics(run) if line["step"] <= step)
        draft.write_text("".join(kept), encoding="utf-8")
        draft.replace(self.file)
        self.board = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter  # slow to import

            self.board = SummaryWriter(run / "tensorboard", purge_step=step + 1)

    def write(self, metrics: Mapping[str, Any]) -> None:
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN
        with self.file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        if self.board:
            for name, value in line.items():
                if name != "step" and value is not None:
                    self.board.add_scalar(name, value, line["step"])

    def close(self) -> None:
        if self.board:
            self.board.close()

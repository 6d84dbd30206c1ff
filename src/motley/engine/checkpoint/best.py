"""A run's held-out losses so far: which step is the best, and how many evaluations have failed to beat it.

They are read from `metrics.jsonl`, which a resumed run cuts back to its checkpoint, so they need no state of their own.
Losses on other held-out data cannot be compared, so `held_out.json` says from which step on that data is today's.
"""

import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path

from motley import durable
from motley.data.index.reader import Index
from motley.engine.checkpoint.format import BEST, folder_of, newest_first
from motley.engine.logging.metrics import held_out_losses
from motley.errors import MotleyError

HELD_OUT = "held_out.json"


@dataclass
class History:
    losses: dict[int, float]  # by step, all on the same held-out data

    @staticmethod
    def of(run: Path) -> "History":
        """The losses on the run's present held-out data."""
        _, since = _read_marker(run)
        return History({step: loss for step, loss in held_out_losses(run).items() if step >= since})

    @staticmethod
    def of_checkpoints(run: Path) -> "History":
        """The losses of the checkpoints that exist. Those on former data count until new data has a finite one."""
        folders = set(newest_first(run))

        def saved(losses: dict[int, float]) -> "History":
            return History({step: loss for step, loss in losses.items() if folder_of(run, step) in folders})

        present = saved(History.of(run).losses)
        return present if present.best_step is not None else saved(held_out_losses(run))

    @property
    def best_step(self) -> int | None:
        """Of equal losses, the first is the best. One that is not finite never is."""
        finite = [(loss, step) for step, loss in self.losses.items() if math.isfinite(loss)]
        return min(finite)[1] if finite else None

    @property
    def since_best(self) -> int:
        """The number of evaluations after the best one."""
        best_step = self.best_step or 0
        return sum(step > best_step for step in self.losses)


def best_folder(run: Path) -> Path | None:
    """The checkpoint with the lowest held-out loss, if any was evaluated."""
    step = History.of_checkpoints(run).best_step
    return None if step is None else folder_of(run, step)


def no_best(run: Path) -> MotleyError:
    return MotleyError(
        f"{run}{BEST}: no checkpoint of {run} has a held-out loss. Leave out {BEST} to take the last one, or train "
        "with data.eval and train.eval_every"
    )


def note_held_out_data(run: Path, index: Index, done: int) -> bool:
    """Records what a run evaluates on after `done` steps. Returns whether that ends a history on other data."""
    digest = hashlib.sha256(index.digests().tobytes()).hexdigest()
    former_digest, since = _read_marker(run)
    after_evaluated = max((step + 1 for step in held_out_losses(run) if step <= done), default=0)
    has_changed = former_digest not in (None, digest)
    since = after_evaluated if has_changed else min(since, after_evaluated)
    durable.replace(run / HELD_OUT, json.dumps({"sha256": digest, "since": since}) + "\n")
    return has_changed and after_evaluated > 0


def _read_marker(run: Path) -> tuple[str | None, int]:
    """The digest of the held-out samples, and the first step that may have been evaluated on them."""
    try:
        marker = json.loads((run / HELD_OUT).read_bytes())
        return marker["sha256"], int(marker["since"])
    except (OSError, ValueError, LookupError, TypeError):  # the runs of version 0.1.0 have none
        return None, 0

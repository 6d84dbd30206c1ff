"""Whether to save or to stop after a step: for a new best, for `train.patience`, or because a callback asks.

The first rank decides, since it has the run's history and calls the callbacks. One small all-reduce tells the others,
but only in steps in which there can be something to tell.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from motley.engine.callbacks import Callback, Control
from motley.engine.checkpoint.best import History
from motley.engine.runtime.world import World


class Decision(NamedTuple):
    is_best: bool = False  # this step has the lowest held-out loss so far
    out_of_patience: bool = False
    save: bool = False  # a callback has asked for it, as for the next
    stop: bool = False  # or has failed


class Steering:
    """All ranks make one and call it alike."""

    def __init__(
        self, run: Path, steps: int, patience: int | None, callbacks: Sequence[Callback], world: World
    ) -> None:
        """The run's log must have been cut back to the step that it resumes from."""
        self.run = run
        self.steps = steps
        self.patience = patience
        self.world = world
        self.failure: Exception | None = None  # a callback's. It is raised once the run has saved
        self._history = world.on_first(lambda: History.of(run))
        self._has_callbacks = world.on_first(lambda: bool(callbacks))
        self._callbacks = callbacks if world.rank == 0 else ()
        self._control = Control(run, steps)

    def after_step(self, metrics: Mapping[str, Any]) -> None:
        for callback in self._callbacks:
            self._call(callback.on_step, metrics)

    def after_evaluation(self, step: int, loss: float) -> None:
        self._history.losses[step] = loss
        best_step = self._history.best_step
        best_loss = None if best_step is None else self._history.losses[best_step]
        metrics = {"step": step, "eval_loss": loss, "best_step": best_step, "best_eval_loss": best_loss}
        for callback in self._callbacks:
            self._call(callback.on_evaluation, metrics)

    def decide(self, step: int) -> Decision:
        """What all ranks are to do about this step. Callbacks' requests count once."""
        is_evaluated = step in self._history.losses
        if not is_evaluated and not self._has_callbacks:
            return Decision()
        control, self._control = self._control, Control(self.run, self.steps)
        decision = Decision(
            is_best=step == self._history.best_step,
            out_of_patience=is_evaluated and self.patience is not None and self._history.since_best >= self.patience,
            save=control.wants_save,
            stop=control.wants_stop or self.failure is not None,
        )
        return self._of_first_rank(decision)

    def _call(self, hook: Callable[[Mapping[str, Any], Control], None], metrics: Mapping[str, Any]) -> None:
        if self.failure is not None:
            return
        self.world.watchdog.note("in a callback")
        try:
            hook(dict(metrics), self._control)  # a copy, so that it cannot change the log
        except Exception as error:
            self.failure = error

    def _of_first_rank(self, decision: Decision) -> Decision:
        if self.world.everyone.size == 1:
            return decision
        flags = torch.tensor(decision if self.world.rank == 0 else Decision(), dtype=torch.int32)
        flags = flags.to(self.world.device)
        self.world.everyone.sum_([flags])
        return Decision._make((flags > 0).tolist())

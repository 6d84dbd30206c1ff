"""Users' own code within the training loop. It sees the metrics, and can ask to save or to stop."""

import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from motley import plugins
from motley.errors import MotleyError, either, first_line

HOOKS = ("on_step", "on_evaluation")


@dataclass
class Control:
    """What a callback can ask for. All ranks do it before the next step."""

    run: Path  # the run's folder
    steps: int  # the run's length
    wants_save: bool = False
    wants_stop: bool = False

    def save(self) -> None:
        """Asks for a checkpoint of this step, which is kept like those of `train.save_every`."""
        self.wants_save = True

    def stop(self) -> None:
        """Asks to save this step and end the run. The same command resumes it."""
        self.wants_stop = True


class Callback:
    """Override either method. Only the first rank calls them, and the others wait meanwhile."""

    def on_step(self, metrics: Mapping[str, Any], control: Control) -> None:
        """Called after each step, with its line of `metrics.jsonl`."""

    def on_evaluation(self, metrics: Mapping[str, Any], control: Control) -> None:
        """Called after each evaluation, with `step`, `eval_loss`, `best_step` and `best_eval_loss`."""


_REGISTERED: list[tuple[str | None, Callback]] = []  # each with the plugin that registered it, if one did


def register(callback: Callback) -> None:
    """Adds a callback to the runs whose recipes name the calling plugin; or, outside a plugin, to all later runs."""
    _check(callback)
    _REGISTERED.append((plugins.being_imported(), callback))


def of_run(given: Iterable[Callback], plugin_names: Iterable[str] | None) -> tuple[Callback, ...]:
    """The registered callbacks that belong to a run with these plugins, and then the given ones."""
    if not isinstance(given, Iterable):
        raise MotleyError("callbacks: takes a list, as in callbacks=[Mine()]")
    owners = {None, *map(plugins.identity, plugin_names or ())}
    callbacks = (*(callback for owner, callback in _REGISTERED if owner in owners), *given)
    for callback in callbacks:
        _check(callback)
    return callbacks


def check_portable(callbacks: Iterable[Callback]) -> None:
    """Refuses a callback that cannot be copied to a rank's process."""
    for callback in callbacks:
        try:
            pickle.dumps(callback)
        except Exception as error:  # an object's own `__reduce__` may raise anything
            raise MotleyError(
                f"callbacks: {type(callback).__name__} cannot be copied to the ranks ({first_line(error)}). Define its "
                "class at the top of a module, and open files and connections in its methods"
            ) from None


def _check(callback: object) -> None:
    if not isinstance(callback, Callback):
        raise MotleyError(f"callbacks: {callback!r} is no instance of a subclass of motley.Callback")
    for name in dir(type(callback)):
        if name.startswith("on_") and name not in HOOKS:
            raise MotleyError(
                f"callbacks: {type(callback).__name__}.{name} would never be called; name it {either(HOOKS)}"
            )

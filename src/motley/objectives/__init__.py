"""What is minimised. An objective sees the model only through its head."""

import inspect
from collections.abc import Callable

from motley.errors import MotleyError, either
from motley.objectives.cross_entropy import CrossEntropy
from motley.objectives.distill import Distill
from motley.objectives.dpo import Dpo
from motley.objectives.grpo import Grpo
from motley.objectives.objective import REFERENCE, Head, Objective
from motley.objectives.token_weights import TokenWeights
from motley.recipe import objectives as settings

__all__ = ["REFERENCE", "CrossEntropy", "Dpo", "Grpo", "Head", "Objective", "TokenWeights", "objective_of", "register"]

STEP_METRICS = frozenset(("step", "loss", "grad_norm", "lr", "tokens", "supervised_tokens", "samples", "updated"))

_REGISTERED: dict[str, Callable[..., Objective]] = {}


def register(name: str, objective: Callable[..., Objective]) -> None:
    """Makes `objective: NAME` mean this class. The recipe's further keys are its keyword arguments."""
    if name.strip().lower() in settings.KINDS:
        raise MotleyError(f"objective: {name} is one of Motley's own; register yours under another name")
    _REGISTERED[name] = objective


def objective_of(chosen: settings.ObjectiveSettings) -> Objective:
    match chosen:
        case settings.CrossEntropy():
            return CrossEntropy()
        case settings.Dpo():
            return Dpo(chosen.beta)
        case settings.Distill():
            return Distill(chosen.weight)
        case settings.Grpo():
            return Grpo(chosen.clip_low, chosen.clip_high)
        case settings.Plugin():
            return _registered(chosen)


def _registered(chosen: settings.Plugin) -> Objective:
    if chosen.name not in _REGISTERED:
        known = either([*settings.BUILT_IN, *_REGISTERED])
        raise MotleyError(f"objective: must be {known}, got {chosen.name!r}; `plugins` names the code that adds others")
    make = _REGISTERED[chosen.name]
    try:
        inspect.signature(make).bind(**chosen.arguments)
    except TypeError as error:
        raise MotleyError(f"objective: {chosen.name} does not take these settings: {error}") from None
    objective = make(**chosen.arguments)
    if not isinstance(objective, Objective):
        raise MotleyError(f"objective: {chosen.name} is no subclass of motley.objectives.Objective")
    if taken := STEP_METRICS.intersection(objective.metrics):
        raise MotleyError(f"objective: every run logs `{min(taken)}`, so {chosen.name}'s metric needs another name")
    return objective

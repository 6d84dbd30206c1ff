"""The keys of `objective`: a section for each kind."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from motley.recipe.sections import KIND, Section, Tagged, setting
from motley.recipe.values import Amount, Bounds, ByName, Location, OneOrMore, Share, Text

BUILT_IN = ("cross_entropy", "dpo", "distill", "grpo")
KINDS = (*BUILT_IN, "plugin")


def _at_most_one(weight: float) -> float:
    if weight > 1:
        raise ValueError(f"must be from 0 to 1, got {weight}")
    return weight


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(Section):
    """Supervised training."""

    kind: Literal["cross_entropy"] = setting("Learns to predict the supervised tokens.", "cross_entropy")


@dataclass(frozen=True, kw_only=True)
class Dpo(Section):
    """Training on preferences."""

    kind: Literal["dpo"] = setting("Learns to [prefer](objectives.md#dpo) a row's `chosen` to its `rejected`.", "dpo")
    beta: Annotated[float, Bounds(1e-9)] = setting(
        "The factor of DPO's margins. A larger one keeps the model closer to the one that it began as.", 0.1
    )


@dataclass(frozen=True, kw_only=True)
class Distill(Section):
    """Training on a teacher's scores."""

    kind: Literal["distill"] = setting("Learns a [teacher's](objectives.md#distillation) likeliest tokens.", "distill")
    scores: OneOrMore[Location] = setting(
        "The files that `motley score --top-k` wrote with the teacher, for all of `data.train` and `data.eval`.",
        MISSING,
        changes_result=False,  # so that they may move; the data's fingerprint has what they hold
    )
    weight: Annotated[Amount, AfterValidator(_at_most_one)] = setting(
        "The teacher's share of the loss, from 0 to 1. The rest is cross-entropy on the data's own tokens.", 0.5
    )


@dataclass(frozen=True, kw_only=True)
class Grpo(Section):
    """Training on rewards."""

    kind: Literal["grpo"] = setting("Learns from sampled answers and their [advantages](objectives.md#grpo).", "grpo")
    clip_low: Share = setting("How far below 1 a token's probability over the sampler's is clipped.", 0.2)
    clip_high: Amount = setting("How far above 1 a token's probability over the sampler's is clipped.", 0.2)


@dataclass(frozen=True, kw_only=True)
class Plugin(Section):
    """An objective of the user's own."""

    kind: Literal["plugin"] = setting(
        "[Your own](extending.md#an-objective). `{kind: NAME, KEY: VALUE}` is short for its `name` and `arguments`.",
        "plugin",
    )
    name: Text = setting("The name under which a plugin has registered the objective.", MISSING)
    arguments: ByName[Any] = setting("The keyword arguments that the objective's class is called with.", dict)


def _with_plugin_spelled_out(value: Any) -> Any:
    """Plugins are imported only once the recipe has been read, so any unknown kind may be one of theirs."""
    written = dict(value) if isinstance(value, Mapping) else {KIND: value}
    kind = written.pop(KIND, None)
    if not isinstance(kind, str) or kind.strip().lower() in KINDS:
        return value
    return {KIND: "plugin", "name": kind, "arguments": written}


ObjectiveSettings = CrossEntropy | Dpo | Distill | Grpo | Plugin
WrittenObjective = Annotated[Tagged[ObjectiveSettings], BeforeValidator(_with_plugin_spelled_out)]

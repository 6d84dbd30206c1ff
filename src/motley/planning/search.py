"""The fastest setups that fit. Every family of layouts is tuned on estimates, and the best few on simulated steps."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from motley.planning.prediction import Prediction, Predictor
from motley.planning.setup import Setup
from motley.planning.space import PLACEMENTS, SHARED, Choice, Space
from motley.recipe.schema import LLM

HOPELESS = 1.2  # a family that is so much slower than the best of its placement, even with endless memory
THRIFT = 0.004  # all of the memory is worth this share of the time: of two that are as fast, the smaller wins
SIMULATED = 2  # families of each placement, at least
TUNED = ("micro_tokens", "wave", "replicas", "interleave", "lean")  # knobs whose effect only simulation shows
Knobs = Mapping[str, Sequence[Any]]


class Score(NamedTuple):
    excess: float  # bytes beyond the memory
    seconds: float


IMPOSSIBLE = Score(math.inf, math.inf)


class Search:
    def __init__(self, predictor: Predictor, world: int, open_keys: Collection[str]) -> None:
        self.predictor, self.space = predictor, Space(predictor, world, open_keys)
        self.room = predictor.hardware.usable_bytes
        self._estimates: dict[tuple[Any, ...], tuple[float, float]] = {}
        self._predictions: dict[str, Prediction] = {}

    def best(self, count: int, placements: Collection[str] = PLACEMENTS) -> list[Prediction]:
        """The fastest first, each of another family. Beside `count` of them, the best of each placement is kept."""
        tuned = [pair for placement in placements for pair in self.roughly(placement) if not pair[0].excess]
        tuned.sort(key=lambda pair: pair[0])
        chosen = tuned[:count]
        for placement in placements:
            own = [pair for pair in tuned if pair[1]["placement"] == placement][:SIMULATED]
            chosen += [pair for pair in own if pair not in chosen]

        found: dict[str, tuple[Score, str]] = {}
        for _, choice in chosen:
            knobs = self.space.knobs(choice)
            near = {knob: _around(knobs[knob], choice[knob], knob) for knob in TUNED if knob in knobs}
            score, choice = _descend(choice, near, self._simulated, rounds=1)
            if not score.excess and (setup := self.space.setup(choice)):
                found.setdefault(_key(setup), (score, choice["placement"]))
        ranked = sorted(found, key=found.__getitem__)
        firsts = {found[key][1]: key for key in reversed(ranked)}.values()
        return [self._predictions[key] for at, key in enumerate(ranked) if at < count or key in firsts]

    def least_excess(self) -> float | None:
        """The bytes by which the most sparing setup overfills a rank; None if there is no setup at all."""
        least = math.inf
        for family in self.space.families():
            if all((knobs := self.space.knobs(family)).values()):
                sparing = family | {knob: values[0] for knob, values in knobs.items()}
                some = {knob: values for knob, values in knobs.items() if knob in ("ep", "lean") or ".tp" in knob}
                if not (least := min(least, _descend(sparing, some, self._estimated, rounds=1)[0].excess)):
                    break
        return None if least == math.inf else least

    def roughly(self, placement: str = SHARED) -> list[tuple[Score, Choice]]:
        """The best choice of each family that has a chance."""
        hopes = []
        for family in self.space.families([placement]):
            if all((knobs := self.space.knobs(family)).values()):
                hopes.append((self._hope(family, knobs), family, knobs))
        found, best = [], math.inf
        for hope, family, knobs in sorted(hopes, key=lambda entry: entry[0]):
            if hope > HOPELESS * best:
                break
            sparing, coupled = {knob: values[0] for knob, values in knobs.items()}, f"{LLM}.recompute"
            rest = {knob: values for knob, values in knobs.items() if knob != coupled}
            tried = (_descend(family | sparing | {coupled: value}, rest, self._estimated) for value in knobs[coupled])
            found.append(min(tried, key=lambda pair: pair[0]))
            best = best if found[-1][0].excess else min(best, found[-1][0].seconds)
        return found

    def _hope(self, family: Choice, knobs: Knobs) -> float:
        """About the family's least seconds, if memory were endless."""
        first = ("ep", "replicas", "lean", "wave")
        lavish = {knob: values[0 if knob in first or knob.endswith(".tp") else -1] for knob, values in knobs.items()}
        sizes = {"micro_tokens": knobs["micro_tokens"][::-4]}
        return _descend(family | lavish, sizes, partial(self._estimated, limited=False), rounds=1)[0].seconds

    def _score(self, seconds: float, peak: float) -> Score:
        return Score(max(peak - self.room, 0), seconds * (1 + THRIFT * peak / self.room))

    def _estimated(self, choice: Choice, limited: bool = True) -> Score:
        if (key := tuple(sorted(choice.items()))) not in self._estimates:
            setup = self.space.setup(choice)
            self._estimates[key] = self.predictor.estimate(setup) if setup else IMPOSSIBLE
        seconds, peak = self._estimates[key]
        return self._score(seconds, peak) if limited else Score(0, seconds)

    def _simulated(self, choice: Choice) -> Score:
        if (rough := self._estimated(choice)).excess or (setup := self.space.setup(choice)) is None:
            return rough
        if (key := _key(setup)) not in self._predictions:
            self._predictions[key] = self.predictor.predict(setup)
        return self._score(self._predictions[key].step_s, self._predictions[key].peaks.max())


def _key(setup: Setup) -> str:
    return repr(setup.settings())


def _around(values: Sequence[Any], value: Any, knob: str) -> Sequence[Any]:
    at = values.index(value)
    return values[:4] if knob == "replicas" else values if knob == "wave" else values[max(at - 2, 0) : at + 2]


def _descend(choice: Choice, knobs: Knobs, score: Callable[[Choice], Score], rounds: int = 3) -> tuple[Score, Choice]:
    """Turn one knob at a time to its best value."""
    best = score(choice)
    for _ in range(rounds):
        before = best
        for knob, values in knobs.items():
            for value in values:
                if (own := score(tried := choice | {knob: value})) < best:
                    best, choice = own, tried
        if best == before:
            break
    return best, choice

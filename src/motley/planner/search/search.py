"""The fastest setups that fit. Every family of layouts is tuned on estimates, and the best few on simulated steps."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from motley.planner.cost.prediction import Prediction, Predictor
from motley.planner.search.space import PLACEMENTS, Choice, Space
from motley.planner.setup import Setup
from motley.recipe.schema import LLM

FAMILIES = 16  # of each placement, at most, that fit
HOPELESS = 1.2  # a family is not tried if each next smaller one is so much slower than the best
THRIFT = 0.004  # all of the memory is worth this share of the time: of two that are as fast, the smaller wins
SIMULATED = 2  # families of each placement, at least, and as many without a pipeline
TUNED = ("micro_tokens", "wave", "replicas", "interleave", "lean")  # knobs whose effect only simulation shows
CLOSE = 1.06  # what is simulated in that tuning is estimated, and begins, within this of the best
SIZES = ("tp", "cp", "pp")
Knobs = Mapping[str, Sequence[Any]]


class Score(NamedTuple):
    excess: float  # bytes beyond the memory
    seconds: float


IMPOSSIBLE = Score(math.inf, math.inf)


class Search:
    def __init__(self, predictor: Predictor, world: int, open_keys: Collection[str]) -> None:
        self.predictor, self.space = predictor, Space(predictor, world, open_keys)
        self.room = predictor.hardware.usable_bytes
        self._estimates: dict[tuple[Any, ...], Score] = {}
        self._families: dict[str, list[tuple[Score, Choice]]] = {}
        self._predictions: dict[str, Prediction] = {}

    def best(self, count: int, placements: Collection[str] = PLACEMENTS) -> list[Prediction]:
        """The fastest first, each of another family. Beside `count` of them, the best of each placement is kept."""
        tuned = [pair for placement in placements for pair in self._roughly(placement) if not pair[0].excess]
        tuned.sort(key=lambda pair: pair[0])
        chosen = tuned[:count]
        for placement in placements:
            own = [pair for pair in tuned if pair[1]["placement"] == placement]
            flat = [pair for pair in own if pair[1].get("pp", 1) == 1]  # estimates flatter a pipeline of ragged packs
            chosen += [pair for pair in (*own[:SIMULATED], *flat[:SIMULATED]) if pair not in chosen]

        found: dict[str, tuple[Score, str]] = {}
        leaders: dict[str, float] = {}
        for rough, choice in sorted(chosen, key=lambda pair: self._simulated(pair[1])):
            score, placement = self._simulated(choice), choice["placement"]
            if score.excess or score.seconds <= CLOSE * leaders.setdefault(placement, score.seconds):
                knobs = {knob: values for knob, values in self.space.knobs(choice).items() if knob in TUNED}
                score, choice = _descend(choice, knobs, partial(self._simulated, within=CLOSE * rough.seconds), 1)
            if not score.excess and (setup := self.space.setup(choice)):
                found.setdefault(_key(setup), (score, placement))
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

    def _roughly(self, placement: str) -> list[tuple[Score, Choice]]:
        """The best choice of each family that has a chance. Replicas grow from the best so far while that helps."""
        if placement in self._families:
            return self._families[placement]
        found: dict[tuple[int, ...], tuple[Score, Choice]] = {}
        left = {tuple(family.get(size, 1) for size in SIZES): family for family in self.space.families([placement])}
        left = {sizes: family for sizes, family in left.items() if all(self.space.knobs(family).values())}
        smaller = {sizes: list(_next_smaller(sizes, left)) for sizes in left}

        def neighbour(sizes: tuple[int, ...]) -> tuple[Score, Choice]:
            tried = (found[own] for own in smaller[sizes] if own in found)
            return min(tried, key=lambda pair: pair[0], default=(IMPOSSIBLE if smaller[sizes] else Score(0, 0), {}))

        while left and sum(not score.excess for score, _ in found.values()) < FAMILIES:
            sizes = min(left, key=lambda own: (neighbour(own)[0], math.prod(own)))
            (near, like), best = neighbour(sizes), min((score for score, _ in found.values()), default=IMPOSSIBLE)
            if not best.excess and near > Score(0, HOPELESS * best.seconds):
                break
            family = left.pop(sizes)
            found[sizes] = self._tuned(family, self.space.knobs(family), like)
        return self._families.setdefault(placement, list(found.values()))

    def _tuned(self, family: Choice, knobs: Knobs, like: Choice) -> tuple[Score, Choice]:
        """From a neighbour's choice. Recomputation is held each way in turn, since the other knobs must follow it."""
        tried, held = [], f"{LLM}.recompute"
        start = family | {knob: like[knob] if like.get(knob) in own else own[0] for knob, own in knobs.items()}
        for value in sorted(knobs[held]):
            rest = {knob: values for knob, values in knobs.items() if knob != held}
            if self._estimated(own := start | {held: value}).excess:
                own |= {knob: values[0] for knob, values in rest.items() if knob != "ep"}
            tried.append(_descend(own, rest, self._estimated))
        return min(tried, key=lambda pair: pair[0])

    def _score(self, seconds: float, peak: float) -> Score:
        return Score(max(peak - self.room, 0), seconds * (1 + THRIFT * peak / self.room))

    def _estimated(self, choice: Choice) -> Score:
        if (key := tuple(sorted(choice.items()))) not in self._estimates:
            setup = self.space.setup(choice)
            self._estimates[key] = self._score(*self.predictor.estimate(setup)) if setup else IMPOSSIBLE
        return self._estimates[key]

    def _simulated(self, choice: Choice, within: float = math.inf) -> Score:
        if self._estimated(choice) > Score(0, within) or (setup := self.space.setup(choice)) is None:
            return IMPOSSIBLE
        if (key := _key(setup)) not in self._predictions:
            self._predictions[key] = self.predictor.predict(setup)
        return self._score(self._predictions[key].step_s, self._predictions[key].peaks.max())


def _key(setup: Setup) -> str:
    return repr(setup.settings())


def _next_smaller(sizes: tuple[int, ...], known: Collection[tuple[int, ...]]) -> Iterator[tuple[int, ...]]:
    for axis, size in enumerate(sizes):
        below = ((*sizes[:axis], other, *sizes[axis + 1 :]) for other in reversed(range(1, size)))
        yield from islice((own for own in below if own in known), 1)


def _descend(choice: Choice, knobs: Knobs, score: Callable[[Choice], Score], rounds: int = 3) -> tuple[Score, Choice]:
    """Turn one knob at a time, each way, until two values in a row are worse than the best."""
    best = score(choice)
    for _ in range(rounds):
        before = best
        for knob, values in knobs.items():
            at = values.index(choice[knob])
            for way in (values[at + 1 :], values[:at][::-1]):
                worse = 0
                for value in way:
                    if (own := score(tried := choice | {knob: value})) < best:
                        best, choice, worse = own, tried, 0
                    elif own > best and (worse := worse + 1) == 2:
                        break
        if best == before:
            break
    return best, choice

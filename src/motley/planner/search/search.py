"""The search for the fastest setups that fit.

It has two phases. First, the options of each promising shape are tuned by coordinate descent on quick estimates. Then
the best few candidates are simulated, and tuned once more on the options that an estimate cannot judge.
"""

import math
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

from motley.parallel.setup import Setup
from motley.planner.cost.prediction import Prediction, Predictor
from motley.planner.search.space import PLACEMENTS, Candidate, Options, Space
from motley.recipe.schema import LLM

MAX_SHAPES = 16  # that fit, of each placement
HOPELESS = 1.2  # a shape is not tried if each next smaller one is so much slower than the best
MEMORY_PENALTY = 0.004  # all of the memory is worth this share of the time: of two that are as fast, the smaller wins
MIN_SIMULATED = 2  # shapes of each placement, and as many without a pipeline
SIMULATED_OPTIONS = ("micro_tokens", "wave", "replicas", "interleave", "first_stage_relief")
CLOSE = 1.06  # the second phase tunes only what is so close to the best, and tries only what is estimated to stay so

GridSizes = tuple[int, ...]  # the LLM's tp, cp and pp


class Score(NamedTuple):
    """Lower is better. Since scores compare as tuples, any setup that fits beats any that does not."""

    excess: float  # bytes beyond the memory
    seconds: float


IMPOSSIBLE = Score(math.inf, math.inf)


class Scored(NamedTuple):
    score: Score
    candidate: Candidate


class Search:
    """A search on `world` ranks, over those keys of the recipe that are open."""

    def __init__(self, predictor: Predictor, world: int, open_keys: Collection[str]) -> None:
        self.predictor = predictor
        self.space = Space(predictor, world, open_keys)
        self._usable_bytes = predictor.hardware.usable_bytes
        self._estimates: dict[tuple[Any, ...], Score] = {}  # by candidate
        self._predictions: dict[str, Prediction] = {}  # by `_key`
        self._tuned_shapes: dict[str, list[Scored]] = {}  # by placement

    def best(self, count: int, placements: Collection[str] = PLACEMENTS) -> list[Prediction]:
        """The `count` fastest setups, each of another shape, and the best of each placement. The fastest is first."""
        shortlist = self._shortlist(count, placements)
        shortlist.sort(key=lambda estimated: self._simulate(estimated.candidate))

        finalists: dict[str, tuple[Score, str]] = {}  # by `_key`: the score and the placement
        leading_seconds: dict[str, float] = {}  # by placement
        for estimate, candidate in shortlist:
            score = self._simulate(candidate)
            placement = candidate["placement"]
            if not score.excess:
                leading_seconds.setdefault(placement, score.seconds)
            if score.excess or score.seconds <= CLOSE * leading_seconds[placement]:
                score, candidate = self._tune_by_simulation(candidate, estimate)
            setup = self.space.setup(candidate)
            if setup and not score.excess:
                finalists.setdefault(_key(setup), (score, placement))

        predictions = []
        placements_seen = set()
        for index, key in enumerate(sorted(finalists, key=lambda key: finalists[key])):
            _, placement = finalists[key]
            if index < count or placement not in placements_seen:
                predictions.append(self._predictions[key])
            placements_seen.add(placement)
        return predictions

    def least_excess(self) -> float | None:
        """The bytes by which the smallest setup overfills a rank: 0 if one fits, and None if there is no setup."""
        least = math.inf
        for shape in self.space.shapes():
            options = self.space.options(shape)
            if not all(options.values()):
                continue
            smallest = shape | {name: values[0] for name, values in options.items()}
            # For these options, no one value always needs the least memory.
            unordered = {
                name: values
                for name, values in options.items()
                if name in ("ep", "first_stage_relief") or name.endswith(".tp")
            }
            tuned = _coordinate_descent(smallest, unordered, self._estimate, rounds=1)
            least = min(least, tuned.score.excess)
            if least == 0:
                break
        return None if least == math.inf else least

    def _shortlist(self, count: int, placements: Collection[str]) -> list[Scored]:
        """The candidates that are worth simulating, with their estimates."""
        fitting = []
        for placement in placements:
            if placement not in self._tuned_shapes:
                self._tuned_shapes[placement] = self._tune_shapes(placement)
            fitting += [tuned for tuned in self._tuned_shapes[placement] if not tuned.score.excess]
        fitting.sort(key=_score_of)

        shortlist = fitting[:count]
        for placement in placements:
            placed = [tuned for tuned in fitting if tuned.candidate["placement"] == placement]
            # Estimates flatter a pipeline whose packs are ragged.
            unpipelined = [tuned for tuned in placed if tuned.candidate.get("pp", 1) == 1]
            for tuned in placed[:MIN_SIMULATED] + unpipelined[:MIN_SIMULATED]:
                if tuned not in shortlist:
                    shortlist.append(tuned)
        return shortlist

    def _tune_shapes(self, placement: str) -> list[Scored]:
        """The best candidate of each shape that has a chance.

        This is a best-first walk from the smallest shape to larger ones, which stops once growing no longer helps.
        """
        untried: dict[GridSizes, Candidate] = {}
        for shape in self.space.shapes([placement]):
            if all(self.space.options(shape).values()):
                untried[shape.get("tp", 1), shape.get("cp", 1), shape.get("pp", 1)] = shape
        smaller_shapes = {sizes: list(_next_smaller(sizes, untried)) for sizes in untried}
        tuned: dict[GridSizes, Scored] = {}

        def best_smaller(sizes: GridSizes) -> Scored:
            if not smaller_shapes[sizes]:  # the walk starts from such a shape
                return Scored(Score(0, 0), {})
            tried = [tuned[smaller] for smaller in smaller_shapes[sizes] if smaller in tuned]
            return min(tried, key=_score_of, default=Scored(IMPOSSIBLE, {}))

        best = IMPOSSIBLE
        fitting = 0
        while untried and fitting < MAX_SHAPES:
            sizes = min(untried, key=lambda sizes: (best_smaller(sizes).score, math.prod(sizes)))
            neighbour = best_smaller(sizes)
            if not best.excess and neighbour.score > Score(0, HOPELESS * best.seconds):
                break
            tuned[sizes] = self._tune_by_estimate(untried.pop(sizes), neighbour.candidate)
            best = min(best, tuned[sizes].score)
            if not tuned[sizes].score.excess:
                fitting += 1
        return list(tuned.values())

    def _tune_by_estimate(self, shape: Candidate, neighbour: Candidate) -> Scored:
        """The best candidate of one shape, starting from the values that served a neighbouring shape best."""
        options = self.space.options(shape)
        start = dict(shape)
        for name, values in options.items():
            start[name] = neighbour[name] if neighbour.get(name) in values else values[0]

        # The best values of the other options depend so much on recomputation that it is held each way in turn.
        recompute_key = f"{LLM}.recompute"
        results = []
        for recompute in reversed(options.pop(recompute_key)):
            candidate = start | {recompute_key: recompute}
            if self._estimate(candidate).excess:  # start from the least memory instead
                candidate |= {name: values[0] for name, values in options.items() if name != "ep"}
            results.append(_coordinate_descent(candidate, options, self._estimate, rounds=3))
        return min(results, key=_score_of)

    def _tune_by_simulation(self, candidate: Candidate, estimate: Score) -> Scored:
        options = {name: values for name, values in self.space.options(candidate).items() if name in SIMULATED_OPTIONS}
        simulate = partial(self._simulate, max_estimate=CLOSE * estimate.seconds)
        return _coordinate_descent(candidate, options, simulate, rounds=1)

    def _score(self, seconds: float, peak_bytes: float) -> Score:
        return Score(
            excess=max(peak_bytes - self._usable_bytes, 0),
            seconds=seconds * (1 + MEMORY_PENALTY * peak_bytes / self._usable_bytes),
        )

    def _estimate(self, candidate: Candidate) -> Score:
        key = tuple(sorted(candidate.items()))
        if key not in self._estimates:
            setup = self.space.setup(candidate)
            if setup is None:
                self._estimates[key] = IMPOSSIBLE
            else:
                estimate = self.predictor.estimate(setup)
                self._estimates[key] = self._score(estimate.step_s, estimate.peak_bytes)
        return self._estimates[key]

    def _simulate(self, candidate: Candidate, max_estimate: float = math.inf) -> Score:
        """A simulation is slow, so it is skipped unless the estimate fits and is within `max_estimate` seconds."""
        if self._estimate(candidate) > Score(0, max_estimate):
            return IMPOSSIBLE
        setup = self.space.setup(candidate)
        assert setup is not None  # or its estimate would be `IMPOSSIBLE`
        key = _key(setup)
        if key not in self._predictions:
            self._predictions[key] = self.predictor.predict(setup)
        prediction = self._predictions[key]
        return self._score(prediction.step_s, prediction.peaks.max())


def _key(setup: Setup) -> str:
    """What tells setups apart. Several candidates may stand for the same one."""
    return repr(setup.settings())


def _score_of(scored: Scored) -> Score:
    return scored.score


def _next_smaller(sizes: GridSizes, known: Collection[GridSizes]) -> Iterator[GridSizes]:
    """Along each axis, the nearest of the `known` sizes below these."""
    for axis, size in enumerate(sizes):
        for smaller_size in reversed(range(1, size)):
            smaller = (*sizes[:axis], smaller_size, *sizes[axis + 1 :])
            if smaller in known:
                yield smaller
                break


def _coordinate_descent(start: Candidate, options: Options, judge: Callable[[Candidate], Score], rounds: int) -> Scored:
    """Change one option at a time, upwards and then downwards, for as many rounds as improve the score."""
    best = Scored(judge(start), start)
    for _ in range(rounds):
        score_before = best.score
        for name, values in options.items():
            index = values.index(best.candidate[name])
            best = _line_search(best, name, values[index + 1 :], judge)
            best = _line_search(best, name, values[:index][::-1], judge)
        if best.score == score_before:
            break
    return best


def _line_search(best: Scored, name: str, values: list[Any], judge: Callable[[Candidate], Score]) -> Scored:
    """Try the values of one option in turn, until two since the last improvement have been worse than the best."""
    worse = 0
    for value in values:
        candidate = best.candidate | {name: value}
        score = judge(candidate)
        if score < best.score:
            best = Scored(score, candidate)
            worse = 0
        elif score > best.score:
            worse += 1
            if worse == 2:
                break
    return best

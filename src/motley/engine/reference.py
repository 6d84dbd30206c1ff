"""The log-probabilities of the model that a run began with. They are scored once and kept in the run's folder."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from motley import durable
from motley.data.index.reader import Index
from motley.engine.checkpoint.format import Progress
from motley.engine.job import Job
from motley.engine.logging.reporter import Reporter
from motley.engine.rank import Rank
from motley.engine.run_folder import REFERENCE_SCORES
from motley.engine.token_scores import token_scores
from motley.errors import MotleyError, counted
from motley.objectives.objective import REFERENCE
from motley.objectives.scoring import LOGPROBS

CHECKED_SAMPLES = 8  # that are scored again, to see that a model is the one which scored them before
LARGEST_DRIFT = 0.1  # of their log-probabilities, on average: more than another layout's or precision's rounding


@dataclass
class _Scores:
    """Of one index's samples."""

    digests: np.ndarray  # [samples]
    starts: np.ndarray  # [samples + 1], in `logprobs`
    logprobs: np.ndarray  # [supervised tokens]; NaN where a sample has not been scored

    @staticmethod
    def empty(index: Index) -> "_Scores":
        starts = np.concatenate([[0], index.supervised.cumsum(dtype=np.int64)])
        return _Scores(np.array(index.digests()), starts, np.full(starts[-1], np.nan, dtype=np.float32))

    def of(self, number: int) -> np.ndarray:
        return self.logprobs[self.starts[number] : self.starts[number + 1]]

    def values_of(self, number: int) -> dict[str, np.ndarray]:
        return {REFERENCE: self.of(number)}

    def is_scored(self) -> np.ndarray:
        """[samples]."""
        return ~np.isnan(self.logprobs[self.starts[:-1]])

    def adopt(self, stored: "_Scores") -> None:
        """Takes the scores of the samples before the first that has been edited."""
        shared = min(len(self.digests), len(stored.digests))
        edited = np.flatnonzero(self.digests[:shared] != stored.digests[:shared])
        tokens = self.starts[edited[0] if len(edited) else shared]
        self.logprobs[:tokens] = stored.logprobs[:tokens]


class Reference:
    """`job` is the given one, whose indexes also yield these scores. Only the samples that it will draw are scored."""

    def __init__(self, job: Job, progress: Progress) -> None:
        assert job.train is not None
        self._indexes = {"train": job.train} | ({"eval": job.eval} if job.eval else {})
        self._scores = {split: _Scores.empty(index) for split, index in self._indexes.items()}
        self._needed = {split: np.ones(len(index), dtype=bool) for split, index in self._indexes.items()}
        self._needed["train"] = _to_be_drawn(job, progress)
        self._unsaved = False
        self.job = replace(
            job,
            train=job.train.with_stored(self._scores["train"]),
            eval=job.eval.with_stored(self._scores["eval"]) if job.eval else None,
        )

    def resume(self, run: Path, starting_model: Callable[[], Rank], reporter: Reporter) -> None:
        """Reads the run's scores. For any that it lacks, the starting model is loaded, and is gone again afterwards."""
        try:
            stored = safetensors.numpy.load((run / REFERENCE_SCORES).read_bytes())
        except (OSError, SafetensorError):
            stored = {}
        for split, scores in self._scores.items():
            if f"{split}.digests" in stored:
                scores.adopt(_Scores(**{field: stored[f"{split}.{field}"] for field in vars(scores)}))
        if any(len(self._missing(split)) for split in self._scores):
            rank = starting_model()
            self._check_is_same_model(rank, run)
            self.score(rank, reporter)
            del rank
            gc.collect()

    def score(self, rank: Rank, reporter: Reporter) -> None:
        """Scores what is missing. `rank` has the starting weights. Bad media are left for the steps to report."""
        for split, scores in self._scores.items():
            numbers = self._missing(split)
            if not len(numbers):
                continue
            reporter.note(f"Scoring {counted(len(numbers), 'sample')} of data.{split} with the starting model")
            for done, scored in enumerate(token_scores(rank, self._indexes[split], numbers), start=1):
                if not scored.fault:
                    scores.of(scored.number)[:] = scored.values[LOGPROBS]
                reporter.progress("Reference", done, len(numbers))
            reporter.finish()
            self._unsaved = True

    def save(self, run: Path) -> None:
        if self._unsaved:
            arrays = {
                f"{split}.{field}": array
                for split, scores in self._scores.items()
                for field, array in vars(scores).items()
            }
            durable.replace(run / REFERENCE_SCORES, safetensors.numpy.save(arrays))
            self._unsaved = False

    def _missing(self, split: str) -> np.ndarray:
        return np.flatnonzero(self._needed[split] & ~self._scores[split].is_scored())

    def _check_is_same_model(self, rank: Rank, run: Path) -> None:
        scores = self._scores["train"]
        numbers = np.flatnonzero(scores.is_scored())[:CHECKED_SAMPLES]
        if not len(numbers):
            return
        again = [scored for scored in token_scores(rank, self._indexes["train"], numbers) if not scored.fault]
        drifts = [np.abs(scored.values[LOGPROBS] - scores.of(scored.number)).mean() for scored in again]
        if drifts and np.mean(drifts) > LARGEST_DRIFT:
            key = "start_from" if self.job.recipe.start_from else "llm.model"
            raise MotleyError(
                f"{key}: further samples need the scores of the model that {run} began with, but these weights score "
                "its earlier samples differently. Put those weights back, or choose another output"
            )


def _to_be_drawn(job: Job, progress: Progress) -> np.ndarray:
    """[samples]: whether any step that is left has it."""
    assert job.train is not None
    order = job.order()
    steps_left = max(job.steps(progress.step, progress.samples) - progress.step, 0)
    is_drawn = np.zeros(len(job.train), dtype=bool)
    for batch in islice(order.batches(progress.samples), steps_left):
        is_drawn[order.samples(batch)] = True
    return is_drawn

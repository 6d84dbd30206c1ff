"""The log-probabilities of the model that a run began with. They are scored once and kept in the run's folder."""

import gc
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from motley import durable
from motley.data.index.reader import Index
from motley.engine.checkpoint.format import Checkpoint, Progress
from motley.engine.checkpoint.retention import RollingTimer
from motley.engine.checkpoint.saver import CannotWrite, cannot_write
from motley.engine.evaluation import batches_of
from motley.engine.job import Job
from motley.engine.logging.reporter import Reporter
from motley.engine.rank import Rank
from motley.engine.run_folder import REFERENCE_SCORES
from motley.engine.runtime.world import World
from motley.engine.stamps import model_stamp, sample_stamps
from motley.engine.token_scores import Scored, scored_batches, token_scores
from motley.errors import MotleyError, Stopped, counted
from motley.lifetime import print_unbuffered, stop_requests
from motley.objectives.objective import REFERENCE
from motley.objectives.scoring import LOGPROBS

CHECKED_SAMPLES = 8  # that are scored again, to see that a model is the one which scored them before
LARGEST_DRIFT = 0.1  # of their log-probabilities, on average: more than another layout's or precision's rounding
STOPPING = "\nStopping: finishing this batch, then saving the scores. A second Ctrl-C exits at once"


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

    def put(self, scored: Scored) -> None:
        """Bad media are left for the steps to report."""
        if not scored.fault:
            self.of(scored.number)[:] = scored.values[LOGPROBS]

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

    def keep_only(self, is_kept: np.ndarray) -> None:
        self.logprobs[np.repeat(~is_kept, np.diff(self.starts))] = np.nan


class Reference:
    """`job` is the given one, whose indexes also yield these scores. Only the samples that it will draw are scored.

    All ranks make one and call it alike. Without a `run`, nothing is read or kept.
    """

    def __init__(self, job: Job, progress: Progress, run: Path | None) -> None:
        assert job.train is not None
        self._run = run
        self._indexes = {"train": job.train} | ({"eval": job.eval} if job.eval else {})
        self._scores = {split: _Scores.empty(index) for split, index in self._indexes.items()}
        self._needed = {split: np.ones(len(index), dtype=bool) for split, index in self._indexes.items()}
        self._needed["train"] = _to_be_drawn(job, progress)
        self._stamps: dict[str, np.ndarray] = {}  # by split; only a run without a checkpoint needs them
        self.job = replace(
            job,
            train=job.train.with_stored(self._scores["train"]),
            eval=job.eval.with_stored(self._scores["eval"]) if job.eval else None,
        )

    def begin(self, rank: Rank, start: Checkpoint | None, reporter: Reporter) -> None:
        """For a run without a checkpoint. It goes on from the scores of an earlier job, as far as they still hold."""
        if self._run:
            stored = self._read()
            assembly = self.job.assembly
            model = rank.world.on_first(lambda: model_stamp(assembly, start, assembly.parts(), rank.world))
            for split, index in self._indexes.items():
                self._stamps[split] = sample_stamps(index, np.flatnonzero(self._needed[split]), model, rank.world)
                self._scores[split].keep_only(_equal(self._stamps[split], stored.get(f"{split}.stamps")))
            if self._has_drifted(rank):  # no stamp shows an edit of a plugin's code
                for scores in self._scores.values():
                    scores.logprobs.fill(np.nan)
        self.score(rank, reporter)

    def resume(self, starting_model: Callable[[], Rank], reporter: Reporter) -> None:
        """Reads the run's scores. For any that it lacks, the starting model is loaded, and is gone again afterwards."""
        self._read()
        if not any(self._is_missing(split).any() for split in self._scores):
            return
        rank = starting_model()
        if self._has_drifted(rank):
            key = "start_from" if self.job.recipe.start_from else "llm.model"
            raise MotleyError(
                f"{key}: further samples need the scores of the model that {self._run} began with, but these weights "
                "score its earlier samples differently. Put those weights back, or choose another output"
            )
        self.score(rank, reporter)
        del rank
        gc.collect()

    def score(self, rank: Rank, reporter: Reporter) -> None:
        """Scores what is missing, with the starting weights. Until it ends, it is kept as often as a checkpoint is."""
        world = rank.world
        timer = RollingTimer(self.job.recipe.train.save_minutes)
        with stop_requests(lambda: self._announce_stop(world)) as request:
            with self._saved_on_failure(world), closing(self._scoring(rank, reporter)) as batches:
                for _ in batches:
                    if any(world.gather(request.signal)):
                        break
                    if world.rank == 0 and timer.due():
                        timer.save_begins()
                        self._save()
                        timer.save_ends()
            world.on_first(self._save)
            agreed_signal = max(world.gather(request.signal))
            if agreed_signal and self._run:
                reporter.note("Stopped while scoring with the starting model; the same command resumes")
        if agreed_signal or request.signal:
            raise Stopped(agreed_signal or request.signal, alone=not agreed_signal)

    def _scoring(self, rank: Rank, reporter: Reporter) -> Generator[None, None, None]:
        """Yields after each batch."""
        for split, scores in self._scores.items():
            batches = self._missing_batches(rank, split)
            if not batches:
                continue
            total = sum(map(len, batches))
            reporter.note(f"Scoring {counted(total, 'sample')} of data.{split} with the starting model")
            done = 0
            try:
                for batch in scored_batches(rank, self._indexes[split], batches):
                    for scored in batch:
                        scores.put(scored)
                        done += 1
                        reporter.progress("Reference", done, total)
                    yield
            finally:
                reporter.finish()

    def _is_missing(self, split: str) -> np.ndarray:
        """[samples]: whether each is needed, and has no scores yet."""
        return self._needed[split] & ~self._scores[split].is_scored()

    def _missing_batches(self, rank: Rank, split: str) -> list[np.ndarray]:
        """They are cut as if no sample had been scored, so that a stop changes no pack, and with it no rounding."""
        is_missing = self._is_missing(split)
        whole_batches = batches_of(rank, self._indexes[split], np.flatnonzero(self._needed[split]))
        return [batch[is_missing[batch]] for batch in whole_batches if is_missing[batch].any()]

    def _announce_stop(self, world: World) -> None:
        if self._run and world.rank == 0:
            print_unbuffered(STOPPING)

    @contextmanager
    def _saved_on_failure(self, world: World) -> Iterator[None]:
        try:
            yield
        except Exception:
            if world.rank == 0:
                with suppress(CannotWrite):  # the failure that led here is the one to report
                    self._save()
            raise

    def _read(self) -> dict[str, np.ndarray]:
        """Adopts the stored scores, and returns all that the file holds."""
        assert self._run is not None
        try:
            stored = safetensors.numpy.load((self._run / REFERENCE_SCORES).read_bytes())
        except (OSError, SafetensorError):
            return {}
        for split, scores in self._scores.items():
            if f"{split}.digests" in stored:
                scores.adopt(_Scores(**{field: stored[f"{split}.{field}"] for field in vars(scores)}))
        return stored

    def _save(self) -> None:
        if self._run is None:
            return
        arrays = {f"{split}.stamps": stamps for split, stamps in self._stamps.items()}
        for split, scores in self._scores.items():
            arrays |= {f"{split}.{field}": array for field, array in vars(scores).items()}
        try:
            durable.replace(self._run / REFERENCE_SCORES, safetensors.numpy.save(arrays))
        except OSError as error:
            raise cannot_write(self._run, error) from None

    def _has_drifted(self, rank: Rank) -> bool:
        """Whether these weights score a few of the samples that have scores otherwise."""
        scores = self._scores["train"]
        numbers = np.flatnonzero(scores.is_scored())[:CHECKED_SAMPLES]
        if not len(numbers):
            return False
        again = [scored for scored in token_scores(rank, self._indexes["train"], numbers) if not scored.fault]
        drifts = [np.abs(scored.values[LOGPROBS] - scores.of(scored.number)).mean() for scored in again]
        return bool(drifts and np.mean(drifts) > LARGEST_DRIFT)


def _equal(stamps: np.ndarray, stored: np.ndarray | None) -> np.ndarray:
    """[samples]: whether each has a stored stamp, and that is the same."""
    is_equal = np.zeros(len(stamps), dtype=bool)
    if stored is not None:
        shared = min(len(stamps), len(stored))
        is_equal[:shared] = stamps[:shared] == stored[:shared]
    return is_equal


def _to_be_drawn(job: Job, progress: Progress) -> np.ndarray:
    """[samples]: whether any step that is left has it."""
    assert job.train is not None
    order = job.order()
    steps_left = max(job.steps(progress.step, progress.samples) - progress.step, 0)
    is_drawn = np.zeros(len(job.train), dtype=bool)
    for batch in islice(order.batches(progress.samples), steps_left):
        is_drawn[order.samples(batch)] = True
    return is_drawn

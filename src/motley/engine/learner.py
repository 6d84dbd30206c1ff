"""One rank's weights as they learn, for `motley train` and the engine for RL alike."""

from collections.abc import Mapping

from motley.engine.checkpoint.format import (
    OPTIMIZER,
    WEIGHTS,
    Checkpoint,
    Origin,
    Progress,
    optimizer_pieces,
    weight_pieces,
)
from motley.engine.checkpoint.saver import Saver
from motley.engine.checkpoint.start_from import Inherited
from motley.engine.job import Job
from motley.engine.logging.journal import Journal
from motley.engine.logging.reporter import Reporter
from motley.engine.model.probe import check_equals_stock
from motley.engine.rank import Rank
from motley.engine.runtime.world import World
from motley.engine.step.consensus import Verdict
from motley.engine.step.optimizer import Optimizer
from motley.engine.step.update import Updater
from motley.errors import MotleyError, counted
from motley.models.llm.fallback_blueprint import FallbackBlueprint
from motley.recipe.schema import LLM


class Diverged(MotleyError):
    """Raised on all ranks at once, with the weights of the last finite step."""


def checked_rank(job: Job, world: World, resume: Checkpoint | None, start: Inherited | None) -> Rank:
    """With the weights of `resume`, or else those of `start`, or else the models' own."""
    starting_weights = start.weights if start else None
    rank = Rank(job, world, resume.weights.fill if resume else starting_weights)
    if isinstance(job.assembly.llm, FallbackBlueprint) and LLM in rank.parts:
        check_equals_stock(rank.parts[LLM], job.assembly, world)
    return rank


class Learner:
    """What a checkpoint holds: a rank's weights, their optimizer, and the run's progress. All ranks make one."""

    def __init__(self, rank: Rank, resume: Checkpoint | None) -> None:
        self._rank = rank
        self._resumed = resume is not None
        self.progress = resume.progress if resume else Progress()
        self.optimizer = Optimizer(rank.parts.values(), rank.job, rank.world)
        self.updater = Updater(rank, self.optimizer)
        if resume:
            resume.restore(self.optimizer)

    def saver(self, journal: Journal, frozen: Mapping[str, Origin], reporter: Reporter) -> Saver:
        state = {
            WEIGHTS: list(weight_pieces(self._rank.parts.values())),
            OPTIMIZER: list(optimizer_pieces(self.optimizer)),
        }
        return Saver(journal, state, frozen, self.progress if self._resumed else None, reporter)

    def advance(self, verdict: Verdict, samples: int, bad_samples: int = 0, is_supervised: bool = True) -> None:
        """Counts a finished step. One without a supervised token is neither an update nor a skip."""
        progress = self.progress
        progress.step += 1
        progress.samples += samples
        progress.bad_samples += bad_samples
        if not verdict.updated:
            progress.skips_in_a_row += 1
        elif is_supervised:
            progress.updates += 1
            progress.skips_in_a_row = 0

    def warn_if_skipped(self, verdict: Verdict, reporter: Reporter) -> None:
        if not verdict.updated:
            reporter.warn(f"step {self.progress.step} made no update: its loss or gradient is not finite")

    def check_skips(self) -> None:
        """Ends a run that has skipped too many updates in a row."""
        progress = self.progress
        if progress.skips_in_a_row >= self._rank.job.recipe.train.max_skips:
            skips = counted(progress.skips_in_a_row, "step")
            raise Diverged(
                f"train.max_skips: the loss or gradient was not finite in {skips} in a row, up to "
                f"step {progress.step}. Lower the learning rate, or look at the weights and data for the cause"
            )

    def is_due(self, every: int) -> bool:
        """Whether the last finished step is one of every so many. With 0, none is."""
        return every > 0 and self.progress.step % every == 0

    def save_if_due(
        self, saver: Saver, verdict: Verdict, is_asked_for: bool = False, is_best: bool = False
    ) -> float | None:
        """Returns the seconds that training was held up, if the step was saved."""
        is_lasting = is_asked_for or self.is_due(self._rank.job.recipe.train.save_every)
        if is_lasting or is_best or verdict.flags.save:
            return saver.save(rolling=not is_lasting)
        return None

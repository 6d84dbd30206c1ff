"""A recipe's model under its layout, driven by its caller: four calls on samples that are held in memory."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from motley.data.index.memory import MemoryIndex
from motley.engine import run_folder
from motley.engine.checkpoint.continuation import Continuation
from motley.engine.checkpoint.rescue import Rescue
from motley.engine.job import Job
from motley.engine.learner import Learner, checked_rank
from motley.engine.logging.journal import Journal
from motley.engine.logging.metrics import check_wandb
from motley.engine.logging.reporter import Reporter
from motley.engine.opening import OpenRun, open_for_training
from motley.engine.runtime.start import Start
from motley.engine.runtime.world import LaunchInfo, join
from motley.engine.step.consensus import Flags, Verdict
from motley.engine.step.result import learning_rates, main_rate
from motley.engine.step.update import EXPERT_TOKENS
from motley.engine.token_scores import token_scores
from motley.errors import MotleyError
from motley.lifetime import stops_deferred, stops_raised
from motley.objectives import Objective
from motley.objectives.distill import Distill
from motley.optim.lr_schedule import lr_factor
from motley.recipe import RecipeLike
from motley.rl.accumulation import adding_to_gradients
from motley.rl.job import job_without_data, load_recipe, schedule_of
from motley.rl.published import PublishedWeights
from motley.rl.rollouts import Pair, Rollout, RolloutReader

Value = TypeVar("Value")


@dataclass
class _Pending:
    """What the calls of `forward_backward` since the last step add up to."""

    loss: Tensor  # this rank's share
    learners: set[str] = field(default_factory=set)
    samples: int = 0
    tokens: int = 0


class Engine:
    """It runs in this process, or as one of torchrun's ranks. All ranks make the same calls with the same samples.

    The recipe needs no `data`. If its `output` holds a run, that run resumes. Use it as a context, or call `close`.
    While it is open, SIGTERM raises `Stopped` between its calls, so that the last step is saved on the way out.
    """

    def __init__(
        self,
        recipe: RecipeLike,
        overrides: Iterable[str] = (),
        *,
        allow_changes: bool = False,
        reporter: Reporter | None = None,
    ) -> None:
        loaded, warnings = load_recipe(recipe, overrides)
        start = Start.of(None, reporter)
        if start.ranks > 1 and dist.is_initialized():
            raise MotleyError("an engine sets torch.distributed up itself; open it before anything else does")
        self._reporter = start.reporter
        for warning in warnings:
            self._reporter.warn(warning)
        check_wandb(loaded.train)
        run_folder.check(loaded)
        continuation = Continuation.of(loaded)
        with start.preparing():
            job, self._builder = job_without_data(continuation, start.ranks, self._reporter)
        self._settings = job.recipe.train
        self._reader = RolloutReader(job.assembly, self._builder)
        self._pending: _Pending | None = None
        self._weights_intact = True  # they are those of the last step that the saver was told of
        with ExitStack() as held:
            self._world = held.enter_context(join(self._settings, start.launch_info or LaunchInfo()))
            template = self._builder.chat.template
            opened = held.enter_context(
                open_for_training(job, self._world, self._reporter, template, continuation.kept_defaults, allow_changes)
            )
            self._load(job, opened, held)
            held.enter_context(stops_raised())
            self._held: ExitStack | None = held.pop_all()
        self._world.watchdog.pause()

    def _load(self, job: Job, opened: OpenRun, held: ExitStack) -> None:
        """The model, from the run's last checkpoint or else from its start. `held` will close its logs and saver."""
        if opened.resume:
            self._reporter.note(f"Resuming after step {opened.resume.progress.step}")
        self._rank = checked_rank(job, self._world, opened.resume, opened.start)
        self._learner = Learner(self._rank, opened.resume)
        self._progress = self._learner.progress
        journal = Journal(job, self._world, Path(job.recipe.output), self.steps, self._settings.steps or 0)
        self._journal = held.enter_context(closing(journal))
        self._saver = held.enter_context(self._learner.saver(journal, opened.frozen, self._reporter))
        self._rescue = held.enter_context(Rescue(self._saver, self._world))

    @property
    def steps(self) -> int:
        """How many the run has taken, those before a resume included."""
        return self._progress.step

    @property
    def rank(self) -> int:
        return self._world.rank

    @property
    def ranks(self) -> int:
        return self._world.everyone.size

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value: for instance, the rollouts that each has sampled."""
        with self._call("gather"):
            return self._world.gather(value)

    def logprobs(self, samples: Sequence[Rollout]) -> list[np.ndarray]:
        """For each sample, the log-probabilities of its answer's tokens under the present weights."""
        with self._call("logprobs"):
            index = self._index(samples, objective=None)
            with self._recovering():
                scores = list(token_scores(self._rank, index))
        for scored in scores:
            if scored.fault:
                raise MotleyError(f"samples, number {scored.number}: {scored.fault}")
        return [scored.values["logprobs"] for scored in scores]

    def forward_backward(
        self, samples: Sequence[Rollout | Pair], objective: Objective | None = None, *, denominator: int | None = None
    ) -> dict[str, float]:
        """Adds the gradients of an objective, or of the recipe's, to those held. Returns its loss and its metrics.

        The loss is a sum over `denominator`, which is otherwise these samples' count of answer tokens, or of pairs.
        """
        objective = objective or self._rank.job.objective
        if not isinstance(objective, Objective):
            raise MotleyError(f"objective: must be an instance of motley.objectives.Objective, got {objective!r}")
        if isinstance(objective, Distill):
            raise MotleyError("objective: distill reads stored scores for data.train, so it needs `motley train`")
        if denominator is not None and not denominator >= 1:
            raise MotleyError(f"denominator: must be at least 1, not {denominator}")

        with self._call("forward_backward"):
            index = self._index(samples, objective, denominator)
            step = self._rank.collator(index, training=True, objective=objective)(np.arange(len(index)))
            step = replace(step, denominator=denominator or step.denominator)
            failures = {number: why for failed in self._world.gather(step.failures) for number, why in failed.items()}
            if failures:
                raise MotleyError(f"samples, number {min(failures)}: {failures[min(failures)]}")
            learners = self._pending.learners if self._pending else ()
            with adding_to_gradients(self._rank.parts.values(), learners), self._recovering():
                loss = self._rank.executor.run(step)
                sums = torch.cat([loss[None], self._rank.executor.metrics(step)])
            self._world.everyone.sum_([sums])

            self._pending = pending = self._pending or _Pending(torch.zeros_like(loss))
            pending.loss += loss
            pending.learners |= step.learners
            pending.samples += len(index)
            pending.tokens += step.tokens
        return dict(zip(("loss", *objective.metrics), sums.tolist(), strict=True))

    def step(self) -> dict[str, Any]:
        """Clips the gradients that are held, updates the weights, and drops them. Returns the step's metrics."""
        with self._call("step"):
            pending, self._pending = self._pending, None
            if pending is None:
                raise MotleyError("step: there are no gradients; call forward_backward first")
            factor = lr_factor(schedule_of(self._settings), self._progress.updates, self._settings.steps or 0)
            flags = Flags(save=self._saver.timer.due())
            self._weights_intact = False
            verdict = self._learner.updater.agree_and_update(pending.loss, pending.learners, factor, flags, {})
            self._learner.advance(verdict, pending.samples)
            metrics = self._metrics(pending, verdict, factor)
            self._journal.record(metrics, verdict.statistics[EXPERT_TOKENS])
            self._saver.step_finished(self._progress)
            self._weights_intact = True
            self._journal.flush()
            self._learner.warn_if_skipped(verdict, self._reporter)
            self._saver.check()
            self._learner.save_if_due(self._saver, verdict)
        self._learner.check_skips()
        return metrics

    def weights(self, dtype: torch.dtype | None = None, *, trained_only: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors on the host, one at a time, with the names and dtypes of the model's files. LoRA is merged.

        All ranks get every tensor, and must all go on to the last. `trained_only` leaves out those that never change.
        """
        with self._call("weights"):
            tensors = self._published.tensors(dtype, trained_only)
        step = self.steps
        while True:
            with self._call("weights"):
                if self.steps != step:
                    raise MotleyError("weights: a step has changed them since the first tensor; call it again")
                named = next(tensors, None)
            if named is None:
                return
            yield named

    def save(self) -> None:
        """Writes a checkpoint of the last step into `output`. Gradients that wait for a step are no part of it."""
        with self._call("save"):
            self._saver.save_and_wait()

    def close(self) -> None:
        """Saves the last step, and leaves the job. An exception that is under way counts as in a `with` block."""
        self.__exit__(*sys.exc_info())

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        held = self._held
        if held is None:
            return
        try:
            if self._progress.updates and self._weights_intact:
                held.callback(self._save_after_failure if error and self.ranks > 1 else self.save)
            held.__exit__(kind, error, trace)
        finally:
            self._held = None

    def _save_after_failure(self) -> None:
        """The other ranks may be sampling, or waiting for this one, so their threads write their shares."""
        with stops_deferred():
            self._rescue.request()

    @cached_property
    def _published(self) -> PublishedWeights:
        return PublishedWeights(self._rank, self._builder)

    @contextmanager
    def _call(self, name: str) -> Iterator[None]:
        """Within a call, `train.timeout` holds and a signal waits. Between calls the caller may take any time."""
        if self._held is None:
            raise MotleyError(f"{name}: the engine is closed")
        if not self._weights_intact:
            raise MotleyError(
                f"{name}: step {self.steps + 1} failed halfway, and may have changed some of the weights. "
                "Open a new engine, which resumes from the last checkpoint"
            )
        self._world.watchdog.step = self.steps + 1
        self._world.watchdog.note(name)
        with stops_deferred():
            try:
                yield
            finally:
                self._world.watchdog.pause()

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        """One process may go on after passes that failed, as for lack of memory. What they left behind is dropped."""
        try:
            yield
        except Exception:
            if self.ranks == 1:
                self._rank.restart(self._rank.job)
            raise

    def _index(
        self, rollouts: Sequence[Rollout | Pair], objective: Objective | None, denominator: int | None = None
    ) -> MemoryIndex:
        """Each rank plans the passes by itself, so unlike samples would hang the job, or mix up its gradients."""
        samples = self._reader.samples(rollouts, objective)
        if self.ranks > 1:
            digest = hashlib.sha256(repr((type(objective).__name__, denominator)).encode())
            for sample in samples:
                sizes = [(item.position, item.rows) for item in sample.items]
                digest.update(repr((sample.ids, sample.answers, sizes)).encode())
                digest.update(b"".join(np.asarray(values).tobytes() for values in sample.values.values()))
            digests = self._world.gather(digest.digest())
            if odd_ranks := [rank for rank, other in enumerate(digests) if other != digests[0]]:
                raise MotleyError(
                    f"samples: rank {odd_ranks[0]} was handed others than rank 0. Hand all ranks the whole batch; "
                    "`gather` joins what each has sampled"
                )
        return MemoryIndex(samples)

    def _metrics(self, pending: _Pending, verdict: Verdict, factor: float) -> dict[str, Any]:
        return {
            "step": self.steps,
            "loss": verdict.loss,
            "grad_norm": verdict.norm,
            "lr": main_rate(learning_rates(self._rank.job, factor)),
            "tokens": pending.tokens,
            "samples": pending.samples,
            "updated": verdict.updated,
        }

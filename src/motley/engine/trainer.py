"""The training loop of one rank."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from torch import Tensor

from motley.data.index.reader import Index
from motley.engine.callbacks import Callback
from motley.engine.checkpoint.format import Origin, Progress
from motley.engine.checkpoint.rescue import Rescue
from motley.engine.checkpoint.retention import prune
from motley.engine.checkpoint.saver import NO_SPACE, CannotWrite, Saver, cannot_write
from motley.engine.checkpoint.start_from import inherited
from motley.engine.evaluation import evaluation_means
from motley.engine.fitting import fit_by_trial
from motley.engine.input.bad_samples import (
    BadMedia,
    check_bad_share,
    leave_out_ahead,
    report_left_out,
    without_failures,
)
from motley.engine.input.collate import StepInputs
from motley.engine.input.feed import Feed
from motley.engine.input.items import Failures
from motley.engine.job import Job
from motley.engine.learner import Diverged, Learner, checked_rank
from motley.engine.logging.gauges import read_gauges
from motley.engine.logging.journal import Journal
from motley.engine.logging.metrics import SKIPPED, held_out_losses
from motley.engine.logging.reporter import Deferring, Reporter
from motley.engine.opening import OpenRun
from motley.engine.rank import Rank
from motley.engine.reference import Reference
from motley.engine.runtime.world import World
from motley.engine.steering import Decision, Steering
from motley.engine.step.consensus import Flags, Verdict
from motley.engine.step.result import CACHE_COUNTS, GAUGES, StepResult, step_metrics
from motley.errors import counted
from motley.lifetime import StopRequest, print_unbuffered, stop_requests
from motley.optim.lr_schedule import lr_factor

STOPPING = "\nStopping: finishing this step, then saving. A second Ctrl-C exits at once"


class Trainer:
    def __init__(self, job: Job, world: World, reporter: Reporter, opened: OpenRun | None = None) -> None:
        """Without an open run, it starts from the models' own weights, and only takes single steps."""
        resume = opened.resume if opened else None
        start = opened.start if opened else None
        progress = resume.progress if resume else Progress()
        run = Path(job.recipe.output) if opened else None
        self._reference = Reference(job, progress, run) if job.objective.needs_reference else None
        self.job = job = self._reference.job if self._reference else job
        self.world = world
        self.reporter = Deferring(reporter)
        self.settings = job.recipe.train

        if self._reference and resume:  # before the run's own weights take up the memory
            self._reference.resume(self._starting_model, self.reporter)
        self.rank = checked_rank(job, world, resume, start)
        if self._reference and not resume:
            self._reference.begin(self.rank, start.checkpoint if start else None, self.reporter)
        assert job.train is not None
        self.collate = self.rank.collator(job.train, training=True)
        self._learner = Learner(self.rank, resume)
        self.optimizer = self._learner.optimizer
        self.progress = self._learner.progress
        self.steps = job.steps(self.progress.step, self.progress.samples)

        self.request = StopRequest()  # a signal that this rank has received
        self.leaving = False  # all ranks have agreed to stop before the last step
        self.decision = Decision()  # about the last finished step
        self._journal: Journal | None = None  # these three exist while `train` runs
        self._saver: Saver | None = None
        self._feed: Feed | None = None
        self._weights_intact = True  # they are those of the last step that the saver was told of

    def _starting_model(self) -> Rank:
        start = inherited(self.job.assembly, self.world, self.reporter).weights if self.job.recipe.start_from else None
        return Rank(replace(self.job, caching=False), self.world, start)

    def train(self, run: Path, frozen: Mapping[str, Origin] | None = None, callbacks: Sequence[Callback] = ()) -> None:
        """To the last step, or until it is asked to stop or fails. In each case the last finished step is saved."""
        with self._recording(run, frozen or {}) as (journal, saver), Rescue(saver, self.world) as rescue:
            steering = Steering(run, self.steps, self.settings.patience, callbacks, self.world)
            try:
                self._loop(journal, saver, steering)
            except (BadMedia, Diverged):  # these are raised on all ranks at once, so an ordinary save works
                if self.progress.updates:
                    saver.save_and_wait()
                self.rank.caches.finish(self.reporter)
                raise
            except Exception as error:
                if self._weights_intact and not isinstance(error, CannotWrite):
                    rescue.request()
                raise
            saver.save_and_wait()
            self.rank.caches.finish(self.reporter)
        if failure := self._deferred_failure() or steering.failure:
            raise failure

    def _loop(self, journal: Journal, saver: Saver, steering: Steering) -> None:
        if self._lacks_evaluation(journal.run):
            steering.after_evaluation(self.progress.step, self._evaluate_saved(journal, saver)["eval_loss"])
        self._steer(steering)
        if self.leaving:
            return
        if self.world.device.type == "cuda" and self.progress.step < self.steps:
            self._fit_memory()
            self.try_longest_samples()
        with self.feed() as feed:
            self._feed = feed
            save_metrics: dict[str, float] = {}  # of the save before this step
            while self.progress.step < self.steps and not self.leaving:
                with journal.timing(self.progress.step + 1):
                    started = perf_counter()
                    result = self.run_step(next(feed), feed)
                    rates = journal.rates(result.samples, result.metrics["tokens"], perf_counter() - started)
                    metrics = result.metrics | save_metrics | rates
                    journal.record(metrics, result.expert_tokens)
                    saver.step_finished(self.progress)
                    self._weights_intact = True
                self.leaving = result.verdict.flags.stop and self.progress.step < self.steps
                steering.after_step(metrics)
                self._evaluate_if_due(journal, saver, steering, metrics)
                self._steer(steering)
                self._learner.warn_if_skipped(result.verdict, self.reporter)
                self.reporter.step(metrics, self.steps)
                self._stop_if_hopeless(journal.run)
                saver.check()
                save_metrics = self._save_if_due(saver, result.verdict)
        self._refuse_if_never_updated()

    def feed(self) -> Feed:
        """The inputs of the steps that are left."""
        order = self.job.order()
        steps_left = max(self.steps - self.progress.step, 0)
        batches = islice(order.batches(self.progress.samples), steps_left)
        self.world.watchdog.step = self.progress.step + 1
        return Feed(self.collate, map(order.samples, batches), self.world, self.job.recipe.data.workers)

    def step(
        self, inputs: StepInputs, feed: Feed | None = None, observe: Callable[[], None] | None = None
    ) -> dict[str, Any]:
        """`run_step`, for callers that want only the metrics."""
        return self.run_step(inputs, feed, observe).metrics

    def run_step(
        self, inputs: StepInputs, feed: Feed | None = None, observe: Callable[[], None] | None = None
    ) -> StepResult:
        """Run the plan, agree, update. `observe` is called while the weights hold their raw gradients."""
        factor = lr_factor(self.settings, self.progress.updates, self.steps)
        self.world.watchdog.step = self.progress.step + 1
        self._report_left_out(inputs.left_out)
        data_wait = 0.0
        while True:
            loss = self.rank.executor.run(inputs, feed)
            objective_metrics = self._objective_metrics(inputs)
            if observe:
                observe()
            fails_ahead = bool(feed and feed.failures_ahead())
            if feed:
                data_wait += feed.waited()
            verdict = self._agree_and_update(loss, inputs, factor, data_wait, fails_ahead)
            if feed and verdict.flags.bad_media_ahead:
                for outdated in leave_out_ahead(feed, self.world):
                    self.rank.executor.forget(outdated)
            if not verdict.flags.bad_media:
                break
            self._weights_intact = True  # the update was skipped
            inputs = self._without_bad_media(inputs)
            feed = None  # the steps after this one have been prefetched already

        self._learner.advance(verdict, len(inputs.drawn), inputs.bad_samples, is_supervised=bool(inputs.supervised))
        metrics = step_metrics(self.job, self.progress.step, inputs, verdict, factor)
        if objective_metrics is not None:
            metrics |= dict(zip(inputs.objective.metrics, objective_metrics.tolist(), strict=True))
        cache_counts = tuple(map(int, verdict.statistics[CACHE_COUNTS]))
        metrics |= self.rank.caches.report(cache_counts, self.reporter)
        return StepResult(metrics, verdict, inputs.samples)

    def _objective_metrics(self, inputs: StepInputs) -> Tensor | None:
        """Summed over the ranks. They are on the host by the time that the verdict is."""
        if not inputs.objective.metrics:
            return None
        shares = self.rank.executor.metrics(inputs)
        self.world.everyone.sum_([shares])
        return shares.to("cpu", non_blocking=True)

    def _agree_and_update(
        self, loss: Tensor, inputs: StepInputs, factor: float, data_wait: float, fails_ahead: bool
    ) -> Verdict:
        flags = Flags(
            bad_media=bool(inputs.failures),
            bad_media_ahead=fails_ahead,
            stop=bool(self.request.signal or self._deferred_failure()),
            save=self._saver is not None and self._saver.timer.due(),
        )
        statistics = {
            GAUGES: read_gauges(self.world, data_wait),
            CACHE_COUNTS: np.array(self.rank.caches.counts(inputs)),
        }
        self._weights_intact = False
        return self._learner.updater.agree_and_update(loss, inputs.learners, factor, flags, statistics)

    def _without_bad_media(self, inputs: StepInputs) -> StepInputs:
        """The step, planned again without the samples whose media did not decode."""
        again = without_failures(inputs, self.collate, self.world)
        self._report_left_out({sample: why for sample, why in again.left_out.items() if sample not in inputs.left_out})
        return again

    def _report_left_out(self, left_out: Failures) -> None:
        skip = self.job.recipe.data.on_bad_sample == "skip"
        log = self._journal.log if self._journal else None
        list_bad = partial(log.list_bad, self.progress.step + 1) if log else None
        report_left_out(left_out, self.collate.index, skip, self.reporter, list_bad)

    def _fit_memory(self) -> None:
        """Goes on with leaner memory settings, if the largest packs do not fit."""
        fit_by_trial(self.rank, self.reporter)
        self.job = self.rank.job
        self.settings = self.job.recipe.train
        self.collate = self.rank.collator(self.collate.index, training=True)

    def try_longest_samples(self) -> None:
        """A sample longer than a pack needs more memory than any other, and may not come for hours. So it runs now."""
        assert self.job.train is not None
        longest_tried = self.settings.micro_tokens
        for index, training in ((self.job.train, True), (self.job.eval, False)):
            if index is not None and index.tokens.max() > longest_tried:
                longest_tried = int(index.tokens.max())
                self._try_longest_sample(index, training)

    def _try_longest_sample(self, index: Index, training: bool) -> None:
        """Every replica takes it. Nothing is learnt from this pass."""
        longest = int(index.tokens.argmax())
        tokens = int(index.tokens[longest])
        self.reporter.note(f"Trying the longest sample first: {tokens:,} tokens, at {index.place(longest)}")
        replicas = self.job.topology.llm.dp
        samples = [longest] * replicas
        if training:  # with further packs, as in a real step, the gradients are summed in fp32
            order = self.job.order()
            first_batch = order.samples(next(order.batches()))
            samples += first_batch[: 2 * replicas].tolist()
        collate = self.rank.collator(index, training)
        self.rank.executor.run(collate(np.array(samples)))
        for part in self.rank.parts.values():
            part.forget_step()
        self.world.stopwatch.forget_waits()  # so that these waits are not put down to the first step

    @contextmanager
    def _recording(self, run: Path, frozen: Mapping[str, Origin]) -> Iterator[tuple[Journal, Saver]]:
        """Opens the run's logs and its saver, and listens for signals."""
        try:
            self._journal = Journal(self.job, self.world, run, self.progress.step, self.steps)
            with (
                stop_requests(self._announce_stop) as self.request,
                closing(self._journal),
                self._learner.saver(self._journal, frozen, self.reporter) as self._saver,
            ):
                yield self._journal, self._saver
        except OSError as error:
            if error.errno in NO_SPACE or str(error.filename).startswith(str(run)):
                raise cannot_write(run, error) from None
            raise
        finally:
            self.reporter.finish()

    def _announce_stop(self) -> None:
        if self.world.rank == 0:
            print_unbuffered(STOPPING)

    def _deferred_failure(self) -> Exception | None:
        """A failure that has left this rank able to go on. It asks all to stop, and is raised once they have saved."""
        return self.reporter.failure or (self._feed.failure if self._feed else None)

    def _save_if_due(self, saver: Saver, verdict: Verdict) -> dict[str, float]:
        """Returns what the next step's metrics say of it. The last step is saved on the way out."""
        if self.progress.step == self.steps or self.leaving:
            return {}
        pause = self._learner.save_if_due(saver, verdict, self.decision.save, self.decision.is_best)
        return {} if pause is None else {"save_pause_s": pause}

    def _evaluate_if_due(self, journal: Journal, saver: Saver, steering: Steering, metrics: dict[str, Any]) -> None:
        """Adds the held-out loss to the step's metrics, and then has the journal write them."""
        try:
            if self.job.eval and self.progress.step == self.steps:
                metrics |= self._evaluate_saved(journal, saver)
            elif self.job.eval and self._learner.is_due(self.settings.eval_every) and not self.leaving:
                metrics |= self._evaluate()
        finally:  # the step is done, even if a held-out file is bad
            journal.flush()
        if "eval_loss" in metrics:
            steering.after_evaluation(self.progress.step, metrics["eval_loss"])

    def _steer(self, steering: Steering) -> None:
        self.decision = steering.decide(self.progress.step)
        if self.decision.stop or self.decision.out_of_patience:
            self.leaving = self.progress.step < self.steps

    def _evaluate(self) -> dict[str, float]:
        assert self.job.eval is not None
        means = evaluation_means(self.rank, self.job.eval, self.reporter)
        return {f"eval_{name}": mean for name, mean in means.items()}

    def _evaluate_saved(self, journal: Journal, saver: Saver) -> dict[str, float]:
        """The step is saved first, so that nothing that happens in its evaluation can cost the run."""
        if self.progress.updates:
            saver.save_and_wait()
        journal.flush()
        held_out = self._evaluate()
        if journal.log:
            journal.log.amend({"step": self.progress.step, **held_out})
            prune(journal.run, self.settings.keep_checkpoints)  # this one may be the best now
        return held_out

    def _lacks_evaluation(self, run: Path) -> bool:
        """Whether an earlier job ended between saving a step and evaluating it."""
        step = self.progress.step
        if not self.job.eval or not step or not (step == self.steps or self._learner.is_due(self.settings.eval_every)):
            return False
        return self.world.on_first(lambda: step not in held_out_losses(run))

    def _stop_if_hopeless(self, run: Path) -> None:
        """Ends a run that meets too many bad samples, or skips too many updates in a row."""
        progress = self.progress
        max_bad_share = self.job.recipe.data.max_bad_share
        check_bad_share(
            self.collate.index, max_bad_share, f"in {run / SKIPPED}", progress.bad_samples, progress.samples
        )
        self._learner.check_skips()

    def _refuse_if_never_updated(self) -> None:
        if self.progress.step and not self.progress.updates and not self.leaving:
            raise Diverged(
                f"none of the run's {counted(self.progress.step, 'step')} made an update, so nothing was learnt: each "
                "had no sample left, or a loss or gradient that was not finite. Look at the weights and the data"
            )

"""The training loop of one rank."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from motley.engine.checkpoint import format as checkpoint
from motley.engine.checkpoint.format import Checkpoint, Origin, Progress
from motley.engine.checkpoint.rescue import Rescue
from motley.engine.checkpoint.retention import prune
from motley.engine.checkpoint.saver import NO_SPACE, CannotWrite, Saver, cannot_write
from motley.engine.evaluation import evaluation_loss
from motley.engine.input.bad_samples import BadMedia, check_bad_share, without_failures
from motley.engine.input.collate import StepInputs
from motley.engine.input.feed import Feed
from motley.engine.job import Job
from motley.engine.logging.gauges import expert_metrics, gauge_metrics
from motley.engine.logging.journal import Journal
from motley.engine.logging.metrics import SKIPPED, held_out_losses
from motley.engine.logging.reporter import Deferring, Reporter
from motley.engine.model.part import Saved
from motley.engine.model.probe import check_equals_stock
from motley.engine.optimizer import Flags, Optimizer, Verdict, lr_factor
from motley.engine.rank import Rank
from motley.engine.runtime.world import World
from motley.errors import MotleyError, counted
from motley.lifetime import StopRequest, say_at_once, stop_requests
from motley.models.llm.fallback import FallbackBlueprint
from motley.recipe.schema import LLM

STOPPING = "\nStopping: finishing this step, then saving. A second Ctrl-C exits at once"


class Diverged(MotleyError):
    """Raised on all ranks at once, with the weights of the last finite step."""


class Trainer:
    def __init__(
        self, job: Job, world: World, reporter: Reporter, resume: Checkpoint | None = None, start: Saved | None = None
    ) -> None:
        """`start` gives a new run weights that take the place of the models' own."""
        assert job.train is not None
        self.job, self.world, self.reporter, self.settings = job, world, Deferring(reporter), job.recipe.train
        self.rank = Rank(job, world, resume.tensors.fill if resume else start or (lambda name: None))
        if isinstance(llm := job.assembly.llm, FallbackBlueprint) and LLM in self.rank.parts:
            check_equals_stock(self.rank.parts[LLM], llm, world)
        self.collate = self.rank.collator(job.train, training=True)
        self.rates = {name: part.lr for name, part in job.assembly.parts().items() if part.trains}
        self.optimizer = Optimizer(list(self.rank.parts.values()), job.assembly, world)
        self.progress = resume.progress if resume else Progress()
        self._resumed = resume is not None
        if resume:
            resume.restore(self.optimizer)
        self.steps = job.steps(self.progress.step, self.progress.samples)
        self.request, self.leaving = StopRequest(), False  # this rank's, and what all have agreed on
        self._journal: Journal | None = None
        self._saver: Saver | None = None
        self._feed: Feed | None = None
        self._intact = True  # the weights are those of the last step that the saver was told of
        self._samples: np.ndarray  # of the last step
        self._verdict: Verdict  # likewise

    def train(self, run: Path, frozen: Mapping[str, Origin] | None = None) -> None:
        """To the last step, or until it is asked to stop or fails. In each case the last finished step is saved."""
        with self._recording(run, frozen or {}) as (journal, saver), Rescue(saver, self.world) as rescue:
            try:
                self._steps(journal, saver)
            except (BadMedia, Diverged):
                if self.progress.updates:
                    saver.save_and_wait()
                self.rank.caches.finish(self.reporter)
                raise
            except Exception as error:
                if self._intact and not isinstance(error, CannotWrite):
                    rescue.request()
                raise
            saver.save_and_wait()
            self.rank.caches.finish(self.reporter)
        if failure := self._failure():
            raise failure

    def _failure(self) -> Exception | None:
        """One that has left this rank able to go on. It asks all ranks to stop, and is raised once they have saved."""
        return self.reporter.failure or (self._feed.failure if self._feed else None)

    def _steps(self, journal: Journal, saver: Saver) -> None:
        if self._lacks_last_evaluation(journal.run):
            self._evaluate_last(journal, saver)
        if self.world.device.type == "cuda" and self.progress.step < self.steps:
            self.try_longest_samples()
        with self.feed() as feed:
            self._feed = feed
            pause: dict[str, float] = {}
            while self.progress.step < self.steps and not self.leaving:
                with journal.timing(self.progress.step + 1):
                    started = perf_counter()
                    metrics = {**self.step(next(feed), feed), **pause}
                    metrics |= journal.rates(self._samples, metrics["tokens"], perf_counter() - started)
                    journal.record(metrics, self._verdict.expert_tokens)
                    saver.step_finished(self.progress)
                    self._intact = True
                self._evaluate_and_report(journal, saver, metrics)
                self._stop_if_hopeless(journal.run)
                saver.check()
                pause = self._save_if_due(saver)
        self._refuse_if_never_updated()

    @contextmanager
    def _recording(self, run: Path, frozen: Mapping[str, Origin]) -> Iterator[tuple[Journal, Saver]]:
        first, resumed = self.world.rank == 0, self.progress if self._resumed else None
        state = {
            checkpoint.WEIGHTS: list(checkpoint.weight_pieces(self.rank.parts.values())),
            checkpoint.OPTIMIZER: list(checkpoint.optimizer_pieces(self.optimizer)),
        }
        try:
            self._journal = Journal(self.job, self.world, run, self.progress.step, self.steps)
            with (
                stop_requests(lambda: say_at_once(STOPPING) if first else None) as self.request,
                closing(self._journal),
                Saver(self._journal, state, frozen, resumed, self.reporter) as self._saver,
            ):
                yield self._journal, self._saver
        except OSError as error:
            if error.errno in NO_SPACE or str(error.filename).startswith(str(run)):
                raise cannot_write(run, error) from None
            raise
        finally:
            self.reporter.finish()

    def _save_if_due(self, saver: Saver) -> dict[str, float]:
        """Returns what the next step's metrics say of it. The last step is saved on the way out."""
        if self.progress.step == self.steps or self.leaving:
            return {}
        asked_for = self._due(self.settings.save_every)
        if not asked_for and not self._verdict.save:
            return {}
        return {"save_pause_s": saver.save(rolling=not asked_for)}

    def try_longest_samples(self) -> None:
        """A sample longer than a pack needs more memory than any other, and may not come for hours. So it runs now.

        Every replica takes it, beside the samples of an ordinary step. Nothing is learnt from this pass.
        """
        assert self.job.train is not None
        order, replicas, longest_so_far = self.job.order(), self.job.topology.llm.dp, self.settings.micro_tokens
        for index, training in ((self.job.train, True), (self.job.eval, False)):
            if index is None or index.tokens.max() <= longest_so_far:
                continue
            longest = int(index.tokens.argmax())
            longest_so_far = int(index.tokens[longest])
            self.reporter.note(f"Trying the longest sample first: {longest_so_far:,} tokens, at {index.place(longest)}")
            ordinary = order.samples(next(order.batches()))[: 2 * replicas if training else 0]
            self.rank.executor.run(self.rank.collator(index, training)(np.array([*[longest] * replicas, *ordinary])))
            for part in self.rank.parts.values():
                part.forget_step()
            self.world.stopwatch.waited()

    def feed(self) -> Feed:
        order, left = self.job.order(), max(self.steps - self.progress.step, 0)
        batches = map(order.samples, islice(order.batches(self.progress.samples), left))
        self.world.watchdog.step = self.progress.step + 1
        return Feed(self.collate, batches, self.world, self.job.recipe.data.workers)

    def step(
        self, inputs: StepInputs, feed: Feed | None = None, observe: Callable[[], None] | None = None
    ) -> dict[str, Any]:
        """Run the plan, agree, update. `observe` is called while the weights hold their raw gradients."""
        drawn, factor = len(inputs.samples), lr_factor(self.settings, self.progress.updates, self.steps)
        self.world.watchdog.step = number = self.progress.step + 1
        waited, log = 0.0, self._journal.log if self._journal else None
        while True:
            loss = self.rank.executor.run(inputs, feed)
            if observe:
                observe()
            waited += feed.waited() if feed else 0
            save = self._saver is not None and self._saver.timer.due()
            leave = bool(self.request.signal or self._failure())
            flags = Flags(bad_media=bool(inputs.failures), leave=leave, save=save)
            self._intact = False
            verdict = self.optimizer.step(loss, inputs.learners, flags, factor, waited, self.rank.caches.counts(inputs))
            if not verdict.bad_media:
                break
            self._intact = True
            skip = self.job.recipe.data.on_bad_sample == "skip"
            listed = partial(log.list_bad, number) if log else None
            inputs, feed = without_failures(inputs, self.collate, skip, self.world, self.reporter, listed), None
        self._advance(drawn, inputs, verdict)
        return self._metrics(drawn, inputs, verdict, factor) | self.rank.caches.report(verdict.counts, self.reporter)

    def _advance(self, drawn: int, inputs: StepInputs, verdict: Verdict) -> None:
        progress, self._samples, self._verdict = self.progress, inputs.samples, verdict
        progress.step += 1
        progress.samples += drawn
        progress.bad_samples += drawn - len(inputs.samples)
        self.leaving = verdict.leave and progress.step < self.steps
        if not verdict.updated:
            progress.skips_in_a_row += 1
        elif inputs.supervised:
            progress.updates += 1
            progress.skips_in_a_row = 0
            for module in sorted(inputs.learners):
                progress.module_updates[module] = progress.module_updates.get(module, 0) + 1

    def _metrics(self, drawn: int, inputs: StepInputs, verdict: Verdict, factor: float) -> dict[str, Any]:
        metrics = {
            "step": self.progress.step,
            "loss": verdict.loss,
            "grad_norm": verdict.norm,
            "lr": self.rates.get(LLM, next(iter(self.rates.values()), 0.0)) * factor,
            "tokens": inputs.tokens,
            "supervised_tokens": inputs.supervised,
            "samples": len(inputs.samples),
            "bad_samples": drawn - len(inputs.samples),
            "updated": verdict.updated and bool(inputs.supervised),
            **{f"grad_norm/{name}": norm for name, norm in verdict.norms.items()},
            **{f"lr/{name}": rate * factor for name, rate in self.rates.items()},
        }
        if self.job.assembly.llm.has_experts():
            metrics["balance_loss"] = verdict.balance_loss
        return metrics | expert_metrics(verdict.expert_tokens) | gauge_metrics(verdict.gauges, self.job.topology)

    def _evaluate_and_report(self, journal: Journal, saver: Saver, metrics: dict[str, Any]) -> None:
        try:
            if self.job.eval and self.progress.step == self.steps:
                metrics["eval_loss"] = self._evaluate_last(journal, saver)
            elif self.job.eval and self._due(self.settings.eval_every) and not self.leaving:
                metrics["eval_loss"] = evaluation_loss(self.rank, self.job.eval, self.reporter)
        finally:  # the step is done, even if a held-out file is bad
            journal.flush()
        if not self._verdict.updated:
            self.reporter.warn(f"step {self.progress.step} made no update: its loss or gradient is not finite")
        self.reporter.step(metrics, self.steps)

    def _evaluate_last(self, journal: Journal, saver: Saver) -> float:
        """The last step is saved first, so that nothing that happens in its evaluation can cost the run."""
        assert self.job.eval is not None
        if self.progress.updates:
            saver.save_and_wait()
        journal.flush()
        loss = evaluation_loss(self.rank, self.job.eval, self.reporter)
        if journal.log:
            journal.log.amend({"step": self.progress.step, "eval_loss": loss})
            prune(journal.run, self.settings.keep_checkpoints)  # this one may be the best now
        return loss

    def _lacks_last_evaluation(self, run: Path) -> bool:
        """Whether an earlier job ended between the last save and the last evaluation."""
        if not self.job.eval or not 0 < self.progress.step == self.steps:
            return False
        return self.world.on_first(lambda: self.steps not in held_out_losses(run))

    def _due(self, every: int) -> bool:
        return every > 0 and self.progress.step % every == 0

    def _stop_if_hopeless(self, run: Path) -> None:
        counts = self.progress.bad_samples, self.progress.samples
        check_bad_share(self.collate.index, self.job.recipe.data.max_bad_share, f"in {run / SKIPPED}", *counts)
        if (skips := self.progress.skips_in_a_row) >= self.settings.max_skips:
            raise Diverged(
                f"train.max_skips: the loss or gradient was not finite in {counted(skips, 'step')} in a row, up to "
                f"step {self.progress.step}. Lower the learning rate, or look at the weights and data for the cause"
            )

    def _refuse_if_never_updated(self) -> None:
        if self.progress.step and not self.progress.updates and not self.leaving:
            raise Diverged(
                f"none of the run's {counted(self.progress.step, 'step')} made an update, so nothing was learnt: each "
                "had no sample left, or a loss or gradient that was not finite. Look at the weights and the data"
            )

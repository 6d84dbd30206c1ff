"""The training loop of one rank."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from motley.engine import checkpoint
from motley.engine.bad_samples import BadMedia, check_bad_share, without_failures
from motley.engine.checkpoint import Checkpoint, Origin, Progress
from motley.engine.collate import StepInputs
from motley.engine.evaluation import evaluation_loss
from motley.engine.feed import Feed
from motley.engine.gauges import expert_metrics, gauge_metrics
from motley.engine.job import Job
from motley.engine.journal import Journal
from motley.engine.metrics import SKIPPED
from motley.engine.optimizer import Optimizer, Verdict, lr_factor
from motley.engine.part import Saved
from motley.engine.rank import Rank
from motley.engine.report import Reporter
from motley.engine.saver import NO_SPACE, Saver, cannot_write
from motley.engine.world import World
from motley.errors import MotleyError, counted
from motley.lifetime import StopRequest, say_at_once, stop_requests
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
        self.job, self.world, self.reporter, self.settings = job, world, reporter, job.recipe.train
        self.rank = Rank(job, world, resume.tensors.fill if resume else start or (lambda name: None))
        self.collate = self.rank.collator(job.train, training=True)
        self.rates = {name: part.lr for name, part in job.assembly.parts().items() if part.trains}
        self.optimizer = Optimizer(list(self.rank.parts.values()), job.assembly, world)
        self.progress = resume.progress if resume else Progress()
        self._saved = resume.progress.step if resume else None
        if resume:
            resume.restore(self.optimizer)
        if (steps := self.settings.steps) is None:
            steps = self.progress.step + sum(1 for _ in job.order().batches(self.progress.samples))
        self.steps = steps
        self.request, self.leaving = StopRequest(), False  # this rank's, and what all have agreed on
        self._journal: Journal | None = None
        self._samples: np.ndarray  # of the last step
        self._expert_tokens: np.ndarray  # likewise

    def train(self, run: Path, frozen: Mapping[str, Origin] | None = None) -> None:
        """To the last step, or until it is asked to stop. Either way that step is saved."""
        with self._recording(run, frozen or {}) as (journal, saver):
            try:
                self._steps(journal, saver)
            except (BadMedia, Diverged):
                if self.progress.updates:
                    self._save_and_wait(saver)
                self.rank.caches.finish(self.reporter)
                raise
            self._save_and_wait(saver)
            self.rank.caches.finish(self.reporter)

    def _steps(self, journal: Journal, saver: Saver) -> None:
        with self.feed() as feed:
            pause: dict[str, float] = {}
            while self.progress.step < self.steps and not self.leaving:
                with journal.timing(self.progress.step + 1):
                    started = perf_counter()
                    metrics = {**self.step(next(feed), feed), **pause}
                    metrics |= journal.rates(self._samples, metrics["tokens"], perf_counter() - started)
                self._evaluate_and_log(journal, metrics)
                self._stop_if_hopeless(journal.run)
                saver.check()
                due = self._due(self.settings.save_every) and self.progress.step < self.steps and not self.leaving
                pause = {"save_pause_s": self._save(saver)} if due else {}

    @contextmanager
    def _recording(self, run: Path, frozen: Mapping[str, Origin]) -> Iterator[tuple[Journal, Saver]]:
        first, step = self.world.rank == 0, self.progress.step
        state = {
            checkpoint.WEIGHTS: list(checkpoint.weight_pieces(self.rank.parts.values())),
            checkpoint.OPTIMIZER: list(checkpoint.optimizer_pieces(self.optimizer)),
        }
        try:
            self._journal = Journal(self.job, self.world, run, step, self.steps)
            with (
                stop_requests(lambda: say_at_once(STOPPING) if first else None) as self.request,
                closing(self._journal),
                Saver(run, state, frozen, self.settings, self.world, self.reporter) as saver,
            ):
                yield self._journal, saver
        except OSError as error:
            if error.errno in NO_SPACE or str(error.filename).startswith(str(run)):
                raise cannot_write(run, error) from None
            raise
        finally:
            self.reporter.finish()

    def _save(self, saver: Saver, last: bool = False) -> float:
        self._saved = self.progress.step
        return saver.save(self.progress, last)

    def _save_and_wait(self, saver: Saver) -> None:
        if self._saved != self.progress.step:
            self._save(saver, last=True)
        saver.wait()

    def feed(self) -> Feed:
        order, left = self.job.order(), max(self.steps - self.progress.step, 0)
        batches = map(order.samples, islice(order.batches(self.progress.samples), left))
        self.world.watch.step = self.progress.step + 1
        return Feed(self.collate, batches, self.world, self.job.recipe.data.workers)

    def step(
        self, inputs: StepInputs, feed: Feed | None = None, observe: Callable[[], None] | None = None
    ) -> dict[str, Any]:
        """Run the plan, agree, update. `observe` is called while the weights hold their raw gradients."""
        drawn, factor = len(inputs.samples), lr_factor(self.settings, self.progress.updates, self.steps)
        self.world.watch.step = number = self.progress.step + 1
        waited, log = 0.0, self._journal.log if self._journal else None
        while True:
            loss = self.rank.executor.run(inputs, feed)
            if observe:
                observe()
            waited, asked_to_stop = waited + (feed.waited() if feed else 0), bool(self.request.signal)
            failed, counts = bool(inputs.failures), self.rank.caches.counts(inputs)
            verdict = self.optimizer.step(loss, inputs.learners, failed, factor, asked_to_stop, waited, counts)
            if not verdict.bad_media:
                break
            skip = self.job.recipe.data.on_bad_sample == "skip"
            listed = partial(log.list_bad, number) if log else None
            inputs, feed = without_failures(inputs, self.collate, skip, self.world, self.reporter, listed), None
        self._advance(drawn, inputs, verdict)
        return self._metrics(drawn, inputs, verdict, factor) | self.rank.caches.report(verdict.counts, self.reporter)

    def _advance(self, drawn: int, inputs: StepInputs, verdict: Verdict) -> None:
        progress, self._samples, self._expert_tokens = self.progress, inputs.samples, verdict.expert_tokens
        progress.step += 1
        progress.samples += drawn
        progress.bad_samples += drawn - len(inputs.samples)
        self.leaving = verdict.leave and progress.step < self.steps
        if not verdict.updated:
            progress.skips_in_a_row += 1
            self.reporter.warn(f"step {progress.step} made no update: its loss or gradient is not finite")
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
        if self.job.assembly.llm.experts():
            metrics["balance_loss"] = verdict.balance_loss
        return metrics | expert_metrics(verdict.expert_tokens) | gauge_metrics(verdict.gauges, self.job.topology)

    def _evaluate_and_log(self, journal: Journal, metrics: dict[str, Any]) -> None:
        try:
            if self.job.eval and self._due(self.settings.eval_every) and not self.leaving:
                metrics["eval_loss"] = evaluation_loss(self.rank, self.job.eval, self.reporter)
        finally:  # the step is done, even if a held-out file is bad
            journal.write(metrics, self._expert_tokens)
        self.reporter.step(metrics, self.steps)

    def _due(self, every: int) -> bool:
        return self.progress.step == self.steps or (every > 0 and self.progress.step % every == 0)

    def _stop_if_hopeless(self, run: Path) -> None:
        counts = self.progress.bad_samples, self.progress.samples
        check_bad_share(self.collate.index, self.job.recipe.data.max_bad_share, f"in {run / SKIPPED}", *counts)
        if (skips := self.progress.skips_in_a_row) >= self.settings.max_skips:
            raise Diverged(
                f"train.max_skips: the loss or gradient was not finite in {counted(skips, 'step')} in a row, up to "
                f"step {self.progress.step}. Lower the learning rate, or look at the weights and data for the cause"
            )

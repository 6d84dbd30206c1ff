"""The training loop of one rank."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from motley.engine import checkpoint
from motley.engine.bad_samples import BadMedia, without_failures
from motley.engine.checkpoint import Checkpoint, Progress
from motley.engine.collate import StepInputs
from motley.engine.evaluation import evaluation_loss
from motley.engine.feed import Feed
from motley.engine.job import Job
from motley.engine.metrics import MetricsLog
from motley.engine.optimizer import Optimizer, Verdict, lr_factor
from motley.engine.rank import Rank
from motley.engine.report import Reporter
from motley.engine.world import World
from motley.errors import MotleyError, counted
from motley.recipe.schema import LLM


class Diverged(MotleyError):
    """Raised on all ranks at once, with the weights of the last finite step."""


class Trainer:
    def __init__(self, job: Job, world: World, reporter: Reporter, resume: Checkpoint | None = None) -> None:
        assert job.train is not None
        self.job, self.world, self.reporter, self.settings = job, world, reporter, job.recipe.train
        self.rank = Rank(job, world, resume.tensors.fill) if resume else Rank(job, world)
        self.collate = self.rank.collator(job.train, training=True)
        self.rates = {name: part.lr for name, part in job.assembly.parts().items() if part.trains}
        self.optimizer = Optimizer(list(self.rank.parts.values()), list(self.rates), self.settings, world)
        self.progress = resume.progress if resume else Progress()
        self._saved = resume.progress.step if resume else None
        if resume:
            resume.restore(self.optimizer)
        if (steps := self.settings.steps) is None:
            steps = self.progress.step + sum(1 for _ in job.order().batches(self.progress.samples))
        self.steps = steps

    def train(self, run: Path) -> None:
        log = MetricsLog(run, self.progress.step, self.settings.tensorboard) if self.world.rank == 0 else None
        try:
            with self.feed() as feed:
                started = perf_counter()
                for inputs in feed:
                    metrics = self.step(inputs, feed)
                    metrics["tokens_per_s"] = metrics["tokens"] / (perf_counter() - started)
                    self._evaluate_and_log(metrics, log)
                    self._stop_if_diverged()
                    if self._due(self.settings.save_every):
                        self.save(run)
                    started = perf_counter()
            self.save(run)
        except (BadMedia, Diverged):
            if self.progress.updates:
                self.save(run)
            raise
        finally:
            self.reporter.finish()
            if log:
                log.close()

    def feed(self) -> Feed:
        order, left = self.job.order(), max(self.steps - self.progress.step, 0)
        batches = map(order.samples, islice(order.batches(self.progress.samples), left))
        return Feed(self.collate, batches, self.world, self.job.recipe.data.workers)

    def step(
        self, inputs: StepInputs, feed: Feed | None = None, observe: Callable[[], None] | None = None
    ) -> dict[str, Any]:
        """Run the plan, agree, update. `observe` is called while the weights hold their raw gradients."""
        drawn, factor = len(inputs.samples), lr_factor(self.settings, self.progress.updates, self.steps)
        while True:
            loss = self.rank.executor.run(inputs, feed)
            if observe:
                observe()
            verdict = self.optimizer.step(loss, inputs.learners, bool(inputs.failures), factor)
            if not verdict.bad_media:
                break
            skip = self.job.recipe.data.on_bad_sample == "skip"
            inputs, feed = without_failures(inputs, self.collate, skip, self.world, self.reporter), None
        self._advance(drawn, inputs, verdict)
        return self._metrics(drawn, inputs, verdict, factor)

    def _advance(self, drawn: int, inputs: StepInputs, verdict: Verdict) -> None:
        progress = self.progress
        progress.step += 1
        progress.samples += drawn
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
        if self.world.device.type == "cuda":
            metrics["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        return metrics

    def _evaluate_and_log(self, metrics: dict[str, Any], log: MetricsLog | None) -> None:
        try:
            if self.job.eval and self._due(self.settings.eval_every):
                metrics["eval_loss"] = evaluation_loss(self.rank, self.job.eval, self.reporter)
        finally:  # the step is done, even if a held-out image is bad
            if log:
                log.write(metrics)
        self.reporter.step(metrics, self.steps)

    def _due(self, every: int) -> bool:
        return self.progress.step == self.steps or (every > 0 and self.progress.step % every == 0)

    def _stop_if_diverged(self) -> None:
        if (skips := self.progress.skips_in_a_row) >= self.settings.max_skips:
            raise Diverged(
                f"train.max_skips: the loss or gradient was not finite in {counted(skips, 'step')} in a row, up to "
                f"step {self.progress.step}. Lower the learning rate, or look at the weights and data for the cause"
            )

    def save(self, run: Path) -> None:
        if self._saved != self.progress.step:
            folder = checkpoint.save(run, self.progress, self.rank.parts.values(), self.optimizer, self.world)
            self._saved = self.progress.step
            self.reporter.note(f"Saved {folder}")

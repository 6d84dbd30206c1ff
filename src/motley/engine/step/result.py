"""What a training step returns, and its line of metrics."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from motley.engine.input.collate import StepInputs
from motley.engine.job import Job
from motley.engine.logging.gauges import expert_metrics, gauge_metrics
from motley.engine.step.consensus import Verdict
from motley.engine.step.update import EXPERT_TOKENS
from motley.recipe.schema import LLM

GAUGES = "gauges"  # among the verdict's statistics: [ranks, gauges]
CACHE_COUNTS = "cache counts"  # and the feature caches' hits and misses


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, Any]
    verdict: Verdict
    samples: np.ndarray  # those that were trained on, by their numbers in the index

    @property
    def expert_tokens(self) -> np.ndarray:
        """[layers with experts, experts]."""
        return self.verdict.statistics[EXPERT_TOKENS]


def learning_rates(job: Job, lr_factor: float) -> dict[str, float]:
    """Of the parts that train."""
    return {name: part.lr * lr_factor for name, part in job.assembly.parts().items() if part.trains}


def main_rate(rates: dict[str, float]) -> float:
    """The LLM's, or if that is frozen the first trained part's."""
    return rates.get(LLM, next(iter(rates.values()), 0.0))


def step_metrics(job: Job, step: int, inputs: StepInputs, verdict: Verdict, lr_factor: float) -> dict[str, Any]:
    rates = learning_rates(job, lr_factor)
    metrics = {
        "step": step,
        "loss": verdict.loss,
        "grad_norm": verdict.norm,
        "lr": main_rate(rates),
        "tokens": inputs.tokens,
        "supervised_tokens": inputs.supervised,
        "samples": len(inputs.samples),
        "bad_samples": inputs.bad_samples,
        "updated": verdict.updated and bool(inputs.supervised),
        **{f"grad_norm/{part}": norm for part, norm in verdict.norms.items()},
        **{f"lr/{part}": rate for part, rate in rates.items()},
    }
    if job.assembly.llm.has_experts():
        metrics["balance_loss"] = verdict.balance_loss
    metrics |= expert_metrics(verdict.statistics[EXPERT_TOKENS])
    metrics |= gauge_metrics(verdict.statistics[GAUGES], job.topology)
    return metrics

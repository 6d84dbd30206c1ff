"""Forward passes without learning, under the job's own layout, and the loss on held-out data."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from motley.data.index.reader import Index
from motley.engine.input.bad_samples import leave_out_ahead, report_left_out, without_failures
from motley.engine.input.collate import Collator, StepInputs
from motley.engine.input.feed import Feed
from motley.engine.logging.reporter import Reporter
from motley.engine.rank import Rank
from motley.objectives.objective import Objective

PACKS_A_BATCH = 4  # on each replica
LOSS = "loss"


def evaluation_means(
    rank: Rank,
    index: Index,
    reporter: Reporter,
    count: int | None = None,
    progress: Callable[[int], None] = lambda done: None,
    objective: Objective | None = None,
) -> dict[str, float]:
    """The loss and the metrics of an objective, or of the job's, on the first `count` samples. All ranks call this.

    `progress` is told how many samples are done.
    """
    objective = objective or rank.job.objective
    skip = rank.job.recipe.data.on_bad_sample == "skip"
    names = (LOSS, *objective.metrics)
    totals = np.zeros(len(names))
    denominator = 0
    done = 0
    batches = batches_of(rank, index, np.arange(len(index))[:count])
    for step, means in forward_passes(rank, index, batches, objective):
        report_left_out(step.left_out, index, skip, reporter)
        totals += np.array(means) * step.denominator
        denominator += step.denominator
        done += len(step.drawn)
        progress(done)
    return dict(zip(names, (totals / (denominator or np.nan)).tolist(), strict=True))


def forward_passes(
    rank: Rank, index: Index, batches: list[np.ndarray], objective: Objective
) -> Iterator[tuple[StepInputs, list[float]]]:
    """Runs these batches in order. Yields each as it ran in the end, with its loss and then its metrics."""
    collate = rank.collator(index, training=False, objective=objective)
    workers = rank.job.recipe.data.workers if len(batches) > 1 else 0
    with Feed(collate, batches, rank.world, workers) as feed:
        for planned in feed:
            result = _run_without_bad_media(rank, planned, collate, feed)
            rank.world.stopwatch.waited()  # so that these waits are not put down to the next training step
            yield result


def batches_of(rank: Rank, index: Index, numbers: np.ndarray) -> list[np.ndarray]:
    """The samples in their order, cut into batches of about equally many tokens."""
    batch_tokens = PACKS_A_BATCH * rank.job.recipe.train.micro_tokens * rank.job.topology.llm.dp
    batch_of_sample = index.tokens[numbers].cumsum(dtype=np.int64) // batch_tokens
    return np.split(numbers, np.flatnonzero(np.diff(batch_of_sample)) + 1)


def _run_without_bad_media(
    rank: Rank, step: StepInputs, collate: Collator, feed: Feed
) -> tuple[StepInputs, list[float]]:
    while True:
        local_loss = rank.executor.run(step)
        counts = (len(step.failures), len(feed.failures_ahead()))
        sums = torch.stack([*(torch.full_like(local_loss, count) for count in counts), local_loss])
        sums = torch.cat([sums, rank.executor.metrics(step)])
        rank.world.everyone.sum_([sums])
        failures, failures_ahead, *means = sums.tolist()
        if failures_ahead:
            leave_out_ahead(feed, rank.world)
        if not failures:
            return step, means
        step = without_failures(step, collate, rank.world)

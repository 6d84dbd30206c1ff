"""The loss on held-out data, under the job's own layout."""

from collections.abc import Callable

import numpy as np
import torch

from motley.data.index.reader import Index
from motley.engine.input.bad_samples import leave_out_ahead, report_left_out, without_failures
from motley.engine.input.collate import Collator, StepInputs
from motley.engine.input.feed import Feed
from motley.engine.logging.reporter import Reporter
from motley.engine.rank import Rank

PACKS_A_BATCH = 4  # on each replica


def evaluation_loss(
    rank: Rank,
    index: Index,
    reporter: Reporter,
    count: int | None = None,
    progress: Callable[[int], None] = lambda done: None,
) -> float:
    """The mean over all supervised tokens of the first `count` samples. All ranks call this.

    `progress` is told how many samples are done.
    """
    collate = rank.collator(index, training=False)
    skip = rank.job.recipe.data.on_bad_sample == "skip"
    total = 0.0
    denominator = 0
    done = 0
    with Feed(collate, _batches(rank, index, count), rank.world, rank.job.recipe.data.workers) as feed:
        for planned in feed:
            loss, step = _run_without_bad_media(rank, planned, collate, feed)
            report_left_out(step.left_out, index, skip, reporter)
            rank.world.stopwatch.waited()  # so that these waits are not put down to the next training step
            total += loss * step.denominator
            denominator += step.denominator
            done += len(step.drawn)
            progress(done)
    return total / denominator if denominator else float("nan")


def _batches(rank: Rank, index: Index, count: int | None) -> list[np.ndarray]:
    """The samples in their order, cut into batches of about equally many tokens."""
    batch_tokens = PACKS_A_BATCH * rank.job.recipe.train.micro_tokens * rank.job.topology.llm.dp
    batch_of_sample = index.tokens[:count].cumsum(dtype=np.int64) // batch_tokens
    return np.split(np.arange(len(batch_of_sample)), np.flatnonzero(np.diff(batch_of_sample)) + 1)


def _run_without_bad_media(rank: Rank, step: StepInputs, collate: Collator, feed: Feed) -> tuple[float, StepInputs]:
    """The batch's loss, and the batch as it ran in the end."""
    while True:
        local_loss = rank.executor.run(step)
        counts = (len(step.failures), len(feed.failures_ahead()))
        sums = torch.stack([local_loss, *(torch.full_like(local_loss, count) for count in counts)])
        rank.world.everyone.sum_([sums])
        loss, failures, failures_ahead = sums.tolist()
        if failures_ahead:
            leave_out_ahead(feed, rank.world)
        if not failures:
            return loss, step
        step = without_failures(step, collate, rank.world)

"""The loss on held-out data, under the job's own layout."""

import numpy as np
import torch

from motley.data.index.reader import Index
from motley.engine.input.bad_samples import without_failures
from motley.engine.input.feed import Feed
from motley.engine.logging.reporter import Reporter
from motley.engine.rank import Rank

PACKS_A_BATCH = 4  # on each replica


def evaluation_loss(rank: Rank, index: Index, reporter: Reporter, count: int | None = None) -> float:
    """The mean over all supervised tokens of the first `count` samples. All ranks call this."""
    recipe, world, collate = rank.job.recipe, rank.world, rank.collator(index, training=False)
    ends = index.tokens[:count].cumsum(dtype=np.int64)
    batch = ends // (PACKS_A_BATCH * recipe.train.micro_tokens * rank.job.topology.llm.dp)
    batches = np.split(np.arange(len(ends)), np.flatnonzero(np.diff(batch)) + 1)

    total, supervised = 0.0, 0
    with Feed(collate, batches, world, recipe.data.workers) as feed:
        for step in feed:
            while True:
                loss = rank.executor.run(step)
                agreed = torch.stack([loss, torch.full_like(loss, len(step.failures))])
                world.everyone.sum_([agreed])
                if not agreed[1]:
                    break
                step = without_failures(step, collate, recipe.data.on_bad_sample == "skip", world, reporter)
            world.stopwatch.waited()  # it is no part of the next step's
            total += agreed[0].item() * step.supervised
            supervised += step.supervised
    return total / supervised if supervised else float("nan")

"""Media that passed their header at indexing and fail to decode in a step."""

from collections.abc import Callable

import numpy as np

from motley.data.index.reader import Index
from motley.engine.input.collate import Collator, StepInputs
from motley.engine.logging.reporter import Reporter
from motley.engine.runtime.world import World
from motley.errors import MotleyError

# Bad samples count as a share of at least so many, so that an early one in a large data set does not end the run.
FEWEST_COUNTED = 1000


class BadMedia(MotleyError):
    """Raised on all ranks at once, with the weights as the last step left them."""


def without_failures(
    step: StepInputs,
    collate: Collator,
    skip: bool,
    world: World,
    reporter: Reporter,
    listed: Callable[[int, str, str], None] | None = None,
) -> StepInputs:
    """The step, planned again without the samples whose media failed on any rank. Unless `skip`, they end the run.

    All ranks call this once they know of a failure. `listed` gets each such sample's number, place and reason.
    """
    reasons: dict[int, str] = {}
    for rank_failures in world.gather(step.failures):
        reasons |= rank_failures
    failures = [(sample, collate.index.place(sample), reasons[sample]) for sample in sorted(reasons)]
    if listed:
        for sample, place, reason in failures:
            listed(sample, place, reason)
    for _, place, reason in failures:
        if not skip:
            raise BadMedia(f"{place}: {reason}. Mend it, or set data.on_bad_sample to skip")
        reporter.warn(f"skipped {place}: {reason}")
    has_failed = np.isin(step.samples, list(reasons))
    return collate(step.samples[~has_failed])


def check_bad_share(index: Index, limit: float, listed_in: str, bad: int = 0, drawn: int = 0) -> None:
    """Refuses data whose share of bad samples is over the limit.

    Indexing has found some. Of the rest, the share is taken to be that of the `bad` among those `drawn` so far.
    """
    share_at_indexing = index.bad_count() / (index.bad_count() + len(index))
    counted = max(drawn, min(len(index), FEWEST_COUNTED))
    share = share_at_indexing + (1 - share_at_indexing) * bad / counted
    if share > limit:
        raise BadMedia(
            f"data.max_bad_share: {share:.1%} of the samples are bad, and {limit:.1%} are allowed. They are listed "
            f"{listed_in}. Mend them, or raise the share"
        )

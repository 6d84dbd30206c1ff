"""Media that passed their header at indexing and fail to decode in a step."""

from collections.abc import Callable

from motley.data.index.reader import Index
from motley.engine.input.collate import Collator, StepInputs
from motley.engine.input.feed import Feed
from motley.engine.input.items import Failures
from motley.engine.logging.reporter import Reporter
from motley.engine.runtime.world import World
from motley.errors import MotleyError

# Bad samples count as a share of at least so many, so that an early one in a large data set does not end the run.
FEWEST_COUNTED = 1000


class BadMedia(MotleyError):
    """Raised on all ranks at once, with the weights as the last step left them."""


def leave_out_ahead(feed: Feed, world: World) -> list[StepInputs]:
    """Has the steps to come planned again without the samples that any rank has failed to decode so far.

    All ranks call this once they know that there is one. Returns the inputs that will now never be used.
    """
    by_step: dict[int, Failures] = {}
    for of_a_rank in world.gather(feed.failures_ahead()):
        for step, failures in of_a_rank.items():
            by_step.setdefault(step, {}).update(failures)
    return feed.leave_out(by_step)


def without_failures(step: StepInputs, collate: Collator, world: World) -> StepInputs:
    """The same for a step that has run already: a feed's first, or one whose media failed only as it ran."""
    left_out = dict(step.left_out)
    for failures in world.gather(step.failures):
        left_out |= failures
    return collate(step.drawn, left_out)


def report_left_out(
    left_out: Failures,
    index: Index,
    skip: bool,
    reporter: Reporter,
    listed: Callable[[int, str, str], None] | None = None,
) -> None:
    """Unless `skip`, such samples end the run. `listed` gets each one's number, place and reason."""
    failures = [(sample, index.place(sample), left_out[sample]) for sample in sorted(left_out)]
    if listed:
        for sample, place, reason in failures:
            listed(sample, place, reason)
    for _, place, reason in failures:
        if not skip:
            raise BadMedia(f"{place}: {reason}. Mend it, or set data.on_bad_sample to skip")
        reporter.warn(f"skipped {place}: {reason}")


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

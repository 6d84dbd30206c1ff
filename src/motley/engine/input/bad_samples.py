"""Media that passed their header at indexing and fail to decode in a step."""

from collections.abc import Callable

import numpy as np

from motley.data.index.reader import Index
from motley.engine.input.collate import Collator, StepInputs
from motley.engine.logging.reporter import Reporter
from motley.engine.runtime.world import World
from motley.errors import MotleyError

FAIR_COUNT = 1000  # samples. Bad ones are a share of at least so many, lest the first of a large data set end the run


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
    """All ranks call this once they know that one of them failed. The step is planned again without those samples."""
    failures = {number: why for found in world.gather(step.failures) for number, why in found.items()}
    if listed:
        for number, why in sorted(failures.items()):
            listed(number, collate.index.place(number), why)
    for number, why in sorted(failures.items()):
        if not skip:
            raise BadMedia(f"{collate.index.place(number)}: {why}. Mend it, or set data.on_bad_sample to skip")
        reporter.warn(f"skipped {collate.index.place(number)}: {why}")
    return collate(step.samples[~np.isin(step.samples, list(failures))])


def check_bad_share(index: Index, limit: float, listed_in: str, bad: int = 0, drawn: int = 0) -> None:
    """Indexing's share, and of the rest the share that was `bad` among those `drawn`."""
    at_indexing = index.bad_count() / (index.bad_count() + len(index))
    share = at_indexing + (1 - at_indexing) * bad / max(drawn, min(len(index), FAIR_COUNT))
    if share > limit:
        raise BadMedia(
            f"data.max_bad_share: {share:.1%} of the samples are bad, and {limit:.1%} are allowed. They are listed "
            f"{listed_in}. Mend them, or raise the share"
        )

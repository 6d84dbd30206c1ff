"""Images that passed their header at indexing and fail to decode in a step."""

import numpy as np

from motley.engine.collate import Collator, StepInputs
from motley.engine.report import Reporter
from motley.engine.world import World
from motley.errors import MotleyError


class BadMedia(MotleyError):
    """Raised on all ranks at once, with the weights as the last step left them."""


def without_failures(step: StepInputs, collate: Collator, skip: bool, world: World, reporter: Reporter) -> StepInputs:
    """All ranks call this once they know that one of them failed. The step is planned again without those samples."""
    failures = {number: why for found in world.gather(step.failures) for number, why in found.items()}
    for number, why in sorted(failures.items()):
        if not skip:
            raise BadMedia(f"{collate.index.place(number)}: {why}. Mend it, or set data.on_bad_sample to skip")
        reporter.warn(f"skipped {collate.index.place(number)}: {why}")
    return collate(step.samples[~np.isin(step.samples, list(failures))])

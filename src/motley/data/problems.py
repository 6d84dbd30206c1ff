"""What can be wrong with a single sample."""

from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class BadSample(Exception):
    """A sample that cannot be used.

    `reason` is the same for all samples with this kind of fault, and `detail` is about this one.
    `location` is the media at fault, if mending that would mend the sample.
    """

    def __init__(self, reason: str, detail: str = "", location: str | None = None) -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason
        self.location = location


def caught(work: Callable[..., Result], *arguments: Any) -> Result | BadSample:
    """The result of `work`, or the `BadSample` that it raised."""
    try:
        return work(*arguments)
    except BadSample as bad:
        return bad


def changed(noun: str, detail: str) -> BadSample:
    """The fault of a medium that is no longer what the index says of it."""
    return BadSample(f"changed {noun}", f"{detail} when it was indexed; touch the data file to index it again")

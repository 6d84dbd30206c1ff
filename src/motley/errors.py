"""Motley's errors, and wording that their messages share."""

from collections.abc import Iterable
from difflib import get_close_matches


class MotleyError(Exception):
    """Something the user can mend. The message names the place and the cure, and is shown without a traceback."""

    speaks: bool | None = None  # under torchrun, once the ranks have settled it: whether this one tells the user


class OutOfMemory(MotleyError):
    """Of a GPU."""


class RankFailed(RuntimeError):
    """A rank died or hung, or raised something that is no mistake of the user's."""

    speaks: bool | None = None


class SaidElsewhere(RankFailed):
    speaks = False


class Stopped(KeyboardInterrupt):
    """SIGTERM or Ctrl-C has ended the work early, and in good order."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` most likely is a slip for."""
    return next(iter(get_close_matches(word.lower().replace("-", "_"), list(known), n=1, cutoff=0.6)), None)


def either(choices: Iterable[object]) -> str:
    """`1, 2 or 4`."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def counted(count: int, noun: str) -> str:
    """`1 image`, `2,048 images`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def divisors(number: int) -> list[int]:
    """The sizes to offer when one that was asked for does not divide `number`."""
    return [size for size in range(1, number + 1) if number % size == 0]


def first_line(error: BaseException) -> str:
    """A library's complaint, short enough to quote."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)

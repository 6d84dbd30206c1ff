"""Motley's errors, and wording that their messages share."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class MotleyError(Exception):
    """Something the user can mend. The message names the place and the cure, and is shown without a traceback."""

    is_reporter: bool | None = None  # under torchrun, once it is settled: whether this rank prints the error


class OutOfMemory(MotleyError):
    """A GPU has run out of memory."""


class RankFailed(RuntimeError):
    """A rank died or hung, or raised something that is no mistake of the user's."""

    is_reporter: bool | None = None


class ReportedElsewhere(RankFailed):
    """Another rank has failed, and reports the cause."""

    is_reporter = False


class Stopped(KeyboardInterrupt):
    """A signal, or output that has closed, has ended the work early, and in good order."""

    def __init__(self, signal: int, alone: bool = False) -> None:
        """`alone` is true if the other ranks have not agreed to stop, and must be ended."""
        super().__init__(signal, alone)
        self.signal = signal
        self.alone = alone


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word of which `word` is most likely a misspelling."""
    matches = get_close_matches(word.lower().replace("-", "_"), list(known), n=1, cutoff=0.6)
    return matches[0] if matches else None


def either(choices: Iterable[object]) -> str:
    """Lists alternatives, as in `1, 2 or 4`."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in `1 image` or `2,048 images`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def divisors(number: int) -> list[int]:
    """The sizes to offer when one that was asked for does not divide `number`."""
    return [size for size in range(1, number + 1) if number % size == 0]


def first_line(error: BaseException) -> str:
    """The first line of a library's error, which is short enough to quote, or else the error's class."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that it cannot command a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def excerpt(value: object, length: int = 40) -> str:
    """The beginning of a user's value, in quotes, for a message. A URL in it loses its secrets before it is cut."""
    without_secrets = re.sub(r"://[^\s'\"]+", lambda url: redacted(url[0]), str(value)[:10_000])
    return repr(without_secrets[:length])


def redacted(url: str) -> str:
    """The URL without its user, password, query and fragment, any of which may be a secret."""
    scheme, separator, rest = url.partition("://")
    if not separator:
        scheme, separator, rest = url.partition(":/")  # as `Path` spells it
    # A password may hold an unescaped / or ?, so after `user:` (which is no `host:port`) all up to an @ goes.
    without_user = re.sub(r"^([^/?#]*|[^/?#:\[]*:(?!\d+[/?#])[^@]*)@", "", rest)
    return scheme + separator + re.split(r"[?#;]", without_user)[0]


def in_bytes(count: int) -> str:
    """A number of bytes with its unit, as in `1.5 GiB`."""
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 2**10:.1f} KiB"

"""Sets of ranks, as recipes spell them."""

import re
from collections.abc import Iterable

MAX_RANK = 2**20


def parse_ranks(value: object) -> tuple[int, ...]:
    """Reads `0-3`, `0-3,6` or `[0, 1, 4-5]` as sorted ranks. For anything else, a ValueError says what to write."""
    if isinstance(value, int | str) and str(value).strip().isdigit():
        number = int(value)
        raise ValueError(
            f"a bare {number} is ambiguous: write [{number}] for that one rank, "
            f"or 0-{max(number - 1, 0)} for the first {max(number, 1)}"
        )
    ranks: list[int] = []
    pieces = value if isinstance(value, list | tuple) else str(value).split(",")
    for piece in pieces:
        match = re.fullmatch(r"\s*(\d+)\s*(?:[-–]\s*(\d+)\s*)?", str(piece))
        if not match:
            raise ValueError(f"expected a range like 0-3 or a list like [0, 2], got {value!r}")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise ValueError(f"the range {first}-{last} runs backwards: write {last}-{first}")
        if last >= MAX_RANK:
            raise ValueError(f"rank {last} is past the limit of {MAX_RANK - 1}")
        ranks += range(first, last + 1)
    if not ranks:
        raise ValueError("names no rank")
    if len(set(ranks)) < len(ranks):
        raise ValueError(f"names a rank twice: {value!r}")
    return tuple(sorted(ranks))


def format_ranks(ranks: Iterable[int]) -> str:
    """Writes ranks as `0-3,6`."""
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in consecutive_ranges(ranks))


def consecutive_ranges(ranks: Iterable[int]) -> list[tuple[int, int]]:
    """The first and last rank of each stretch without a gap."""
    ranges: list[tuple[int, int]] = []
    for rank in sorted(ranks):
        if ranges and rank == ranges[-1][1] + 1:
            ranges[-1] = (ranges[-1][0], rank)
        else:
            ranges.append((rank, rank))
    return ranges

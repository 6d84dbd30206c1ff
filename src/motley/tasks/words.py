"""The word error rate of transcripts."""

import unicodedata
from collections.abc import Sequence


def words(text: str) -> list[str]:
    """In lower case and without punctuation. An apostrophe does not split a word."""
    letters = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("’", "")
    return "".join(" " if unicodedata.category(letter).startswith("P") else letter for letter in letters).split()


def word_error_rate(pairs: Sequence[tuple[str, str]]) -> float | None:
    """The fewest words to put in, take out or replace, as a share of all right words. The right text comes first."""
    split = [(words(right), words(heard)) for right, heard in pairs]
    total = sum(len(right) for right, _ in split)
    return sum(_edits(right, heard) for right, heard in split) / total if total else None


def _edits(right: list[str], heard: list[str]) -> int:
    costs = list(range(len(heard) + 1))  # from the right words so far, to each beginning of those heard
    for word in right:
        before, costs = costs, [costs[0] + 1]
        for at, other in enumerate(heard):
            costs.append(min(before[at] + (word != other), before[at + 1] + 1, costs[at] + 1))
    return costs[-1]

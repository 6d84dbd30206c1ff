"""Rows for objectives other than cross-entropy: the two sides of a pair, and numbers for an answer's tokens."""

from dataclasses import replace
from typing import Any

import numpy as np

from motley.data.conversation import Turn
from motley.data.problems import BadSample
from motley.data.rows import cells
from motley.data.rows.schema import RowCells
from motley.errors import excerpt
from motley.recipe.columns import COLUMNS, column_name


def with_shared_prompt(chosen: list[Turn], rejected: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    """The turns in which both sides agree are their prompt. Only the answers after it are learnt."""
    sides = [[replace(turn, supervised=False) for turn in turns] for turns in (chosen, rejected)]
    shortest = min(map(len, sides))
    shared = next((number for number in range(shortest) if sides[0][number] != sides[1][number]), shortest - 1)
    if any(side[shared].role != "assistant" or side[-1].role != "assistant" for side in sides):
        raise BadSample("not a pair", "`chosen` and `rejected` must be answers to the same prompt")
    return _as_learnt(chosen, shared), _as_learnt(rejected, shared)


def _as_learnt(turns: list[Turn], first: int) -> list[Turn]:
    """The last turn keeps its own mask."""
    *earlier, last = turns
    marked = [replace(turn, supervised=at >= first and turn.role == "assistant") for at, turn in enumerate(earlier)]
    return [*marked, last]


def token_values(row: RowCells, column: str) -> np.ndarray:
    """A column that the objective reads: one number, or a list with one for each supervised token."""
    cell: Any = row.take(column) if column in COLUMNS else row.keys.take(column_name(column))
    if cell is None:
        kind = "is a pair of answers, for `objective: dpo`, and " if row.column("rejected") else ""
        raise BadSample("unsuitable row", f"it {kind}has no `{column}`, which the objective needs")
    try:
        numbers = np.array(cells.decoded(cell), dtype=np.float32)
    except (TypeError, ValueError):
        raise BadSample("not a number", f"`{column}` is {excerpt(cell)}; give a number, or a list of them") from None
    if column == "logprobs" and not numbers.ndim:  # it would be a whole answer's sum
        raise BadSample("wrong count of numbers", "`logprobs` is one number; give one for each supervised token")
    return numbers

"""A row's cells by what they mean, once the recipe's `columns` and `ignore` have been applied."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from motley.data.rows import cells
from motley.data.rows.keys import Keys
from motley.recipe.columns import COLUMNS, JOIN_PIECES, KNOWN, column_name, joined_columns, named_columns
from motley.recipe.schema import Columns


@dataclass(frozen=True)
class RowSchema:
    """How one data set's rows are read. A column's meaning is one of the keys of `COLUMNS`."""

    columns: Columns = field(default_factory=dict)
    prompt: str | None = None  # for rows that have only a caption or transcript
    ignore: tuple[str, ...] = ()
    as_prompts: bool = False  # rows are to be answered: they need no answer, and a last one is left out
    pairs: bool = False  # each row has a chosen and a rejected answer
    value_columns: tuple[str, ...] = ()  # each row has these, with a number for its answer or for each token of that

    @cached_property
    def named(self) -> frozenset[str]:
        """The columns that the recipe names."""
        return frozenset(name for written in self.columns.values() if written for name in named_columns(written))

    def names(self) -> frozenset[str]:
        """All columns that mean something, in lower case."""
        return (KNOWN | self.named | set(map(column_name, self.value_columns))) - self.ignored

    @cached_property
    def chosen(self) -> Columns:
        """The recipe's `columns`, by meaning. The recipe may use any spelling of one."""
        chosen: Columns = {}
        for meaning, spellings in COLUMNS.items():
            for spelling in spellings:
                if spelling in self.columns:
                    chosen.setdefault(meaning, self.columns[spelling])
        return chosen

    @cached_property
    def ignored(self) -> frozenset[str]:
        """The keys that are not to be read. `columns: {audio: null}` ignores all spellings of that column."""
        ignored = set(map(column_name, self.ignore))
        for meaning, column in self.chosen.items():
            if column is None:
                ignored.update(COLUMNS[meaning])
        return frozenset(ignored - self.named)

    @cached_property
    def spellings(self) -> dict[str, tuple[str, ...]]:
        """For each meaning, the columns that can have it."""
        spellings = {}
        for meaning, usual in COLUMNS.items():
            if chosen := self.chosen.get(meaning):
                spellings[meaning] = named_columns(chosen)
            else:
                spellings[meaning] = tuple(name for name in usual if name not in self.named)
        return spellings

    @cached_property
    def meanings(self) -> dict[str, list[str]]:
        """For each column, the meanings that it has."""
        meanings: dict[str, list[str]] = {}
        for meaning, names in self.spellings.items():
            for name in names:
                meanings.setdefault(name, []).append(meaning)
        return meanings


class RowCells:
    """One row, whose cells are taken by meaning. What is never taken remains in `keys.unread`."""

    def __init__(self, row: dict[str, Any], schema: RowSchema) -> None:
        self.schema = schema
        self.keys = Keys(row, schema.ignored)
        # The meanings that the row has a column for, even an empty one.
        self.meanings = {meaning for name in self.keys.names for meaning in schema.meanings.get(name, ())}

    def column(self, meaning: str) -> str | None:
        """The name of the row's column that has this meaning and a value."""
        return self.keys.first(*self.schema.spellings[meaning]) if meaning in self.meanings else None

    def join(self, meaning: str) -> str | None:
        """The recipe's join of columns for this meaning, if it has one."""
        chosen = self.schema.chosen.get(meaning)
        return chosen if chosen and joined_columns(chosen) else None

    def take(self, meaning: str) -> Any:
        """The value with this meaning, or None."""
        if self.column(meaning) is None:
            return None
        if join := self.join(meaning):
            return self._joined(join)
        return self.keys.take(*self.schema.spellings[meaning])

    def _joined(self, join: str) -> str:
        """Fills in the cells in one pass, so that braces in them are never looked at. An empty cell leaves no line."""

        def filled(piece: re.Match[str]) -> str:
            if piece[1] is None:  # a doubled brace
                return piece[0][0]
            return cells.lines_or_text(self.keys.take(column_name(piece[1])))

        lines = []
        for line in join.split("\n"):
            text = JOIN_PIECES.sub(filled, line)
            if text or not line:
                lines.append(text)
        return "\n".join(lines).strip("\n")

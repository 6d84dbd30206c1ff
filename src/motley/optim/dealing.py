"""Dealing whole matrices out over the ranks that hold shards of them. It is plain data, and the same on all ranks.

A weight is seen as a stack of matrices on top of each other: one, or one for each expert. A matrix is dealt to a rank
that holds some of it, so an expert that one rank holds whole never travels.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, zip_longest
from typing import NamedTuple

BATCH_ELEMENTS = 2**27  # of the matrices that a rank works on at once, unless one alone has more


class Block(NamedTuple):
    """A rectangle in a stack."""

    rows: range
    columns: range

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    def in_rows(self, rows: range) -> "Block":
        """The part of it that lies in these rows."""
        return Block(range(max(self.rows.start, rows.start), min(self.rows.stop, rows.stop)), self.columns)

    def place(self, first_row: int, first_column: int) -> tuple[slice, slice]:
        """Its place in a tensor that begins at this row and column of the stack."""
        rows = slice(self.rows.start - first_row, self.rows.stop - first_row)
        return rows, slice(self.columns.start - first_column, self.columns.stop - first_column)


class Stack(NamedTuple):
    """A weight, and who holds what of it."""

    name: str
    matrices: int
    matrix_shape: tuple[int, int]
    shards: Sequence[Block]  # by rank; replicas have equal ones, and some may be empty


class Run(NamedTuple):
    """Neighbouring matrices of one stack, which go to one rank."""

    stack: Stack
    matrices: range

    @property
    def rows(self) -> range:
        height, _ = self.stack.matrix_shape
        return range(self.matrices.start * height, self.matrices.stop * height)

    def blocks(self) -> dict[int, Block]:
        """What each rank holds of it, for those that hold any."""
        blocks = (shard.in_rows(self.rows) for shard in self.stack.shards)
        return {rank: block for rank, block in enumerate(blocks) if block.size}


Batches = Mapping[int, Sequence[Run]]  # by the rank that works on each; all their matrices have one shape


def deal(stacks: Sequence[Stack]) -> Iterator[Batches]:
    """Rounds, in each of which a rank has at most one batch. Every matrix is in exactly one."""
    by_shape = defaultdict(list)
    for stack in stacks:
        by_shape[stack.matrix_shape].append(stack)
    for shape, alike in by_shape.items():
        batch_size = max(BATCH_ELEMENTS // math.prod(shape), 1)
        hands = _hands(alike, batch_size)
        for batches in zip_longest(*(_in_batches(hand, batch_size) for hand in hands.values())):
            yield {rank: batch for rank, batch in zip(hands, batches, strict=True) if batch}


def _hands(stacks: Sequence[Stack], batch_size: int) -> dict[int, list[Run]]:
    """Each run goes to the one of its holders that has the fewest matrices so far."""
    hands = defaultdict(list)
    loads: dict[int, int] = defaultdict(int)
    for stack in stacks:
        for run, holders in _runs(stack, batch_size):
            rank = min(holders, key=loads.__getitem__)
            hands[rank].append(run)
            loads[rank] += len(run.matrices)
    return dict(sorted(hands.items()))


def _runs(stack: Stack, longest: int) -> Iterator[tuple[Run, list[int]]]:
    """Matrices that the same ranks hold, cut into a run for each of them; and those ranks."""

    def holders_of(matrix: int) -> list[int]:
        return list(Run(stack, range(matrix, matrix + 1)).blocks())

    for holders, neighbours in groupby(range(stack.matrices), holders_of):
        matrices = list(neighbours)
        length = min(math.ceil(len(matrices) / len(holders)), longest)
        stop = matrices[-1] + 1
        for start in matrices[::length]:
            yield Run(stack, range(start, min(start + length, stop))), holders


def _in_batches(runs: Sequence[Run], batch_size: int) -> Iterator[list[Run]]:
    batch: list[Run] = []
    for run in runs:
        if sum(len(each.matrices) for each in [*batch, run]) > batch_size:
            yield batch
            batch = []
        batch.append(run)
    yield batch

"""One rank's part in a round of `dealing`: blocks travel to the ranks that work on their matrices, and come back."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from motley.optim.dealing import Batches, Block
from motley.optim.rule import Peers


class HeldBlock(NamedTuple):
    """What this rank holds of a run."""

    name: str  # of the weight
    block: Block
    worker: int  # the rank that has the run in its batch
    sends: bool  # of the ranks that hold this block, this is the one that the worker takes it from


class _Slot(NamedTuple):
    """A block of this rank's batch, as one rank holds it."""

    holder: int
    block: Block
    first_row: int  # of the block's stack, that the batch's first row stands for
    sends: bool

    def within(self, batch: Tensor) -> Tensor:
        return batch.flatten(0, 1)[self.block.place(self.first_row, 0)]


class Exchange:
    """All peers make one for each round, and call `gather` and then `scatter`. No size depends on the device."""

    def __init__(self, batches: Batches, peers: Peers) -> None:
        self._peers = peers
        self.held: list[HeldBlock] = []  # by worker
        self._slots: list[_Slot] = []  # by holder
        self._travels = False  # anything, between any two ranks
        for worker, runs in batches.items():
            batch_row = 0
            for run in runs:
                self._add(run.stack.name, run.blocks(), worker, first_row=run.rows.start - batch_row)
                batch_row += len(run.rows)
        self._slots.sort(key=lambda slot: slot.holder)

        any_run = next(iter(batches.values()))[0]
        self.matrix_shape = any_run.stack.matrix_shape
        self._matrices = sum(len(run.matrices) for run in batches.get(peers.index, ()))

    def _add(self, name: str, blocks: dict[int, Block], worker: int, first_row: int) -> None:
        me = self._peers.index
        senders = {block: holder for holder, block in blocks.items()}  # of replicas, the last one
        senders[blocks[worker]] = worker
        self._travels |= len(blocks) > 1
        if me in blocks:
            self.held.append(HeldBlock(name, blocks[me], worker, senders[blocks[me]] == me))
        if me == worker:
            self._slots += [
                _Slot(holder, block, first_row, senders[block] == holder) for holder, block in blocks.items()
            ]

    def gather(self, values: Sequence[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
        """From the values of the `held` blocks to this rank's batch: [matrices, rows, columns], perhaps of none."""
        batch = torch.empty((self._matrices, *self.matrix_shape), dtype=dtype, device=device)
        slots = [slot for slot in self._slots if slot.sends]
        outgoing = [(held.worker, value) for held, value in zip(self.held, values, strict=True) if held.sends]
        arrived = self._trade(outgoing, [(slot.holder, slot.block) for slot in slots], like=batch)
        for slot, value in zip(slots, arrived, strict=True):
            slot.within(batch).copy_(value)
        return batch

    def scatter(self, batch: Tensor) -> list[Tensor]:
        """From this rank's batch to the values of the `held` blocks. Every replica gets its own."""
        outgoing = [(slot.holder, slot.within(batch)) for slot in self._slots]
        return list(self._trade(outgoing, [(held.worker, held.block) for held in self.held], like=batch))

    def _trade(
        self, outgoing: Sequence[tuple[int, Tensor]], incoming: Sequence[tuple[int, Block]], like: Tensor
    ) -> Iterator[Tensor]:
        """The values of the `incoming` blocks. Both lists are in the order of their ranks. A rank's own stay put."""
        me = self._peers.index
        own = (value for rank, value in outgoing if rank == me)
        sent = [(rank, value) for rank, value in outgoing if rank != me]
        expected = [(rank, block.size) for rank, block in incoming if rank != me]
        received = like.new_empty(0)
        if self._travels:
            flat = torch.cat([like.new_empty(0), *(value.flatten() for _, value in sent)])
            send_counts = self._by_rank([(rank, value.numel()) for rank, value in sent])
            received = self._peers.all_to_all(flat, send_counts, self._by_rank(expected)).wait()
        others = iter(received.split([size for _, size in expected]))
        return (
            next(own) if rank == me else next(others).view(len(block.rows), len(block.columns))
            for rank, block in incoming
        )

    def _by_rank(self, sizes: Sequence[tuple[int, int]]) -> list[int]:
        totals = [0] * self._peers.size
        for rank, size in sizes:
            totals[rank] += size
        return totals

"""Groups of ranks, and what they do together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from motley import private_apis

# Since torch 2.13 these two have new names.
_RENAMED = hasattr(dist.ProcessGroup, "all_gather_single_coalesced")
_ALL_GATHER = "all_gather_single_coalesced" if _RENAMED else "allgather_into_tensor_coalesced"
_REDUCE_SCATTER = "reduce_scatter_single_coalesced" if _RENAMED else "reduce_scatter_tensor_coalesced"
Value = TypeVar("Value")
Partition = Iterable[Iterable[int]]  # disjoint sets of ascending ranks

# A gloo group's two threads each note the name of the collective that they have finished, in one string and without a
# lock. Where collectives overlap, that now and then corrupts the heap. So Motley's groups on CPUs have one thread.
CPU_BACKEND = "serial_gloo"
dist.Backend.register_backend(CPU_BACKEND, private_apis.gloo_with_one_thread, devices=["cpu"])


@dataclass
class InFlight:
    """Rows on their way here. Whoever needs them first waits for them."""

    rows: Tensor
    work: dist.Work | None = None
    outgoing: Tensor | None = None  # must outlive the send

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        self.work = self.outgoing = None
        return self.rows


@dataclass
class Pending:
    """The results of a coalesced collective that may still be running."""

    results: list[Tensor]
    work: dist.Work | None = None
    inputs: Sequence[Tensor] = ()  # must outlive it

    def wait(self) -> list[Tensor]:
        if self.work is not None:
            self.work.wait()
        self.work = None
        self.inputs = ()
        return self.results


@dataclass
class Group:
    ranks: tuple[int, ...]
    index: int  # of this rank among them
    handle: dist.ProcessGroup | None = None  # None where a rank is alone, and once the job has ended

    @property
    def size(self) -> int:
        return len(self.ranks)

    def gather(self, value: Value) -> list[Value]:
        """Every member's value. It waits for all of them and for the device."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.handle)
        return values

    def sum_(self, tensors: Sequence[Tensor]) -> None:
        """Sum contiguous tensors of one dtype in place, with one message."""
        if self.size == 1 or not tensors:
            return
        flat = tensors[0] if len(tensors) == 1 else torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat, group=self.handle)
        if len(tensors) > 1:
            for tensor, piece in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(piece.view_as(tensor))

    def all_to_all(self, outgoing: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]) -> InFlight:
        """Start to send each member its run of rows, and to receive a run from each."""
        if self.size == 1:
            return InFlight(outgoing)
        outgoing = outgoing.contiguous()
        rows = outgoing.new_empty((sum(receive_counts), *outgoing.shape[1:]))
        work = dist.all_to_all_single(rows, outgoing, list(receive_counts), list(send_counts), self.handle, True)
        return InFlight(rows, work, outgoing)

    def all_gather(self, wholes: list[Tensor], pieces: list[Tensor]) -> Pending:
        """Start to fill each of `wholes` from the members' pieces. This rank's may lie in their places already."""
        if self.size == 1 or not wholes:
            return Pending(wholes)
        return Pending(wholes, getattr(self.handle, _ALL_GATHER)(wholes, pieces), pieces)

    def reduce_scatter(self, pieces: list[Tensor], wholes: list[Tensor]) -> Pending:
        """Start to sum each of the members' `wholes`. This rank's part of each sum goes into `pieces`."""
        if not wholes:
            return Pending(pieces)
        return Pending(pieces, getattr(self.handle, _REDUCE_SCATTER)(pieces, wholes), wholes)

    def all_reduce(self, tensors: list[Tensor]) -> Pending:
        """Start to sum these in place."""
        if self.handle is None or not tensors:
            return Pending(tensors)
        return Pending(tensors, self.handle.allreduce_coalesced(tensors))


@dataclass(frozen=True)
class GroupFactory:
    """Makes groups. Every rank must ask for every group, in the same order, also for those that it is not in."""

    everyone: Group
    device: torch.device
    timeout: timedelta
    made: list[Group] = field(default_factory=list)

    def group(self, partition: Partition, for_all_to_all: bool = False) -> Group:
        """A group for each set of ranks. Returns this rank's, or it alone."""
        mine = self._own_group(partition, backend=None)
        # NCCL connects at first use and blocks while it does, which is safe only here, where all go in one order.
        probe = torch.zeros(mine.size, device=self.device)
        mine.sum_([probe])
        if for_all_to_all:
            mine.all_to_all(probe, [1] * mine.size, [1] * mine.size).wait()
        return mine

    def host_group(self, partition: Partition) -> Group:
        """The same over gloo, so that a host can read an answer without waiting for its device."""
        return self._own_group(partition, backend="gloo")

    def _own_group(self, partition: Partition, backend: str | None) -> Group:
        rank = self.everyone.index
        mine = Group((rank,), 0)
        for ranks in (tuple(map(int, members)) for members in partition):
            handle = dist.new_group(list(ranks), self.timeout, backend) if len(ranks) > 1 else None
            if rank in ranks:
                mine = Group(ranks, ranks.index(rank), cast(dist.ProcessGroup | None, handle))
        self.made.append(mine)
        return mine

    def disconnect(self) -> None:
        """Ends all groups, and gloo's threads with them. One that freed a tensor as Python ends would abort it."""
        dist.destroy_process_group()
        for group in (self.everyone, *self.made):
            group.handle = None

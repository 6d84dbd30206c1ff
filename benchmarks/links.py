"""One card plays rank 0 of a job. Its collectives answer with its own data, and take the time of a real link.

All of a rank's collectives share one link, so they run in turn, on a stream of their own. Each lasts a latency plus its
bytes over the link's rate, and holds some multiprocessors meanwhile, as NCCL does. No other rank is ever late.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from motley.engine.runtime.world import LaunchInfo, World, join
from motley.recipe import Train

TABLE_ROWS = 2**17  # far more copies than the host can launch ahead of the device
MACHINE = 8  # ranks. Their eight ports together are no slower than a ring within the machine.
ALIGNMENT = 16  # in bytes, of the copies that the kernel takes


@dataclass(frozen=True)
class Link:
    gbps: float = 350  # in each direction, within a machine
    network_gbps: float = 50  # of each GPU, between machines
    latency_us: float = 20
    multiprocessors: int = 16

    def seconds(self, size: float, between_machines: float = 0) -> float:
        return self.latency_us * 1e-6 + max(size / self.gbps, between_machines / self.network_gbps) / 1e9


FREE = Link(
    gbps=float("inf"), network_gbps=float("inf"), latency_us=0, multiprocessors=128
)  # a collective is only a copy within the card


class Copy(NamedTuple):
    """`repeats` copies of `size` bytes. After each, the target and the source move on by their steps."""

    target: Tensor
    source: Tensor
    size: int
    repeats: int = 1
    target_step: int = 0
    source_step: int = 0

    def is_aligned(self) -> bool:
        return not (self.target.data_ptr() | self.source.data_ptr() | self.size) % ALIGNMENT

    def by_torch(self) -> None:
        target, source = (tensor.detach().flatten().view(torch.uint8) for tensor in (self.target, self.source))
        shape = (self.repeats if self.target_step else 1, self.size)
        target.as_strided(shape, (self.target_step, 1)).copy_(source[: self.size].clone())


class Transfer(dist.Work):
    def __init__(self, done: torch.cuda.Event | None, copies: Sequence[Copy]) -> None:
        super().__init__()
        self.done = done
        self.copies = copies  # their tensors must outlive it

    def wait(self, *_: object) -> bool:
        if self.done:
            self.done.wait()
        self.copies = ()
        return True


class Emulator:
    """Its methods take the place of a process group's."""

    def __init__(self) -> None:
        self.link = FREE
        self.takes_busiest = False  # the played rank gets, from every rank, what it sends to its busiest expert rank
        self._busiest = 0
        self._stream = torch.cuda.Stream(priority=-1) if torch.cuda.is_available() else None
        self._table = torch.empty((TABLE_ROWS, len(Copy._fields)), dtype=torch.int64, pin_memory=bool(self._stream))
        self._rows = self._table.numpy()
        self._next_row = 0

    def all_gather(self, group: Any, wholes: Any, pieces: Any, *_: object) -> Transfer:
        pairs = zip(_listed(wholes), _listed(pieces), strict=True)
        copies = [Copy(whole, piece, piece.nbytes, group.size(), target_step=piece.nbytes) for whole, piece in pairs]
        return self._run(copies, (group.size() - 1) * sum(copy.size for copy in copies))

    def reduce_scatter(self, group: Any, pieces: Any, wholes: Any, *_: object) -> Transfer:
        pairs = zip(_listed(pieces), _listed(wholes), strict=True)
        copies = [Copy(piece, whole, piece.nbytes, group.size(), source_step=piece.nbytes) for piece, whole in pairs]
        return self._run(copies, (group.size() - 1) * sum(copy.size for copy in copies))

    def all_reduce(self, group: Any, tensors: list[Tensor], *_: object) -> Transfer:
        copies = [Copy(tensor, tensor, tensor.nbytes) for tensor in tensors]
        return self._run(copies, 2 * (1 - 1 / group.size()) * sum(copy.size for copy in copies))

    def all_to_all(
        self, group: Any, incoming: Tensor, outgoing: Tensor, received: list[int], sent: list[int], *_: object
    ) -> Transfer:
        received = received or [len(incoming) // group.size()] * group.size()
        sent = sent or [len(outgoing) // group.size()] * group.size()
        row_bytes = outgoing.shape[1:].numel() * outgoing.itemsize
        size = [
            row_bytes * max(sum(sent[peers]), sum(received[peers]))
            for peers in (slice(1, MACHINE), slice(MACHINE, None))
        ]
        if self.takes_busiest and outgoing.dtype == torch.int64:  # these are the counts of an expert layer
            self._busiest = int(outgoing.flatten(1).sum(dim=1).argmax())
        elif received == sent and not self.takes_busiest:
            return self._run([Copy(incoming, outgoing, outgoing.nbytes)], *size)

        if self.takes_busiest and set(received) == {sent[self._busiest]}:
            run = outgoing[sum(sent[: self._busiest]) :][: received[0]]
            return self._run([Copy(incoming, run, run.nbytes, group.size(), target_step=run.nbytes)], *size)
        if not len(outgoing):
            incoming.zero_()
            return self._run([], *size)
        pieces = incoming.split(len(outgoing))  # any finite rows will do
        return self._run([Copy(piece, outgoing, piece.nbytes) for piece in pieces], *size)

    def _run(self, copies: list[Copy], *size: float) -> Transfer:
        """`size` is the bytes that cross the link in one direction, as `Link.seconds` takes them."""
        rows = []
        for copy in copies:
            if self._stream and copy.is_aligned():
                rows.append((copy.target.data_ptr(), copy.source.data_ptr(), *copy[2:]))
            elif copy.size:
                copy.by_torch()
        if not self._stream:
            return Transfer(None, copies)

        from link_triton import copy_and_hold

        first = self._next_row if self._next_row + len(rows) <= TABLE_ROWS else 0
        self._next_row = first + len(rows)
        if rows:
            self._rows[first : self._next_row] = rows
        self._stream.wait_stream(torch.cuda.current_stream())
        with self._stream:
            nanoseconds = round(1e9 * self.link.seconds(*size))
            copy_and_hold[(self.link.multiprocessors,)](self._table, first, len(rows), nanoseconds, num_warps=32)
        return Transfer(self._stream.record_event(), copies)


METHODS = {  # of torch's process groups, under their names in any version
    "all_gather": [
        "_allgather_base",
        "all_gather_single",
        "allgather_into_tensor_coalesced",
        "all_gather_single_coalesced",
    ],
    "reduce_scatter": [
        "_reduce_scatter_base",
        "reduce_scatter_single",
        "reduce_scatter_tensor_coalesced",
        "reduce_scatter_single_coalesced",
    ],
    "all_reduce": ["allreduce", "allreduce_coalesced"],
    "all_to_all": ["alltoall_base", "all_to_all_single"],
}


def _as_method(collective: Callable[..., Transfer]) -> Callable[..., Transfer]:
    return lambda group, *arguments: collective(group, *arguments)


def _listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


@contextmanager
def first_of(ranks: int, settings: Train) -> Iterator[tuple[World, Emulator]]:
    """Joins a job of so many ranks, of which no other exists."""
    emulator = Emulator()
    init_process_group, new_group = dist.init_process_group, dist.new_group
    stand_ins = {
        "torch.distributed.init_process_group": lambda **_: init_process_group(
            "fake", rank=0, world_size=ranks, store=FakeStore()
        ),
        "torch.distributed.new_group": lambda members, *_, **__: new_group(members),
        "motley.engine.runtime.world.open_store": lambda *_: dist.HashStore(),
        "motley.parallel.groups.Group.gather": lambda group, value: [value] * group.size,
    }
    with ExitStack() as changes:
        for target, stand_in in stand_ins.items():
            changes.enter_context(patch(target, stand_in))
        for collective, names in METHODS.items():
            for name in set(names) & set(dir(dist.ProcessGroup)):
                method = _as_method(getattr(emulator, collective))
                changes.enter_context(patch.object(dist.ProcessGroup, name, method))
        changes.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
        with join(settings, LaunchInfo(size=ranks)) as world:
            yield world, emulator

"""What each rank of a machine is doing, in memory that they share: a rank that hangs cannot be asked."""

import mmap
import os
import struct
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from motley.engine.runtime.launch_info import LaunchInfo

SLOT = struct.Struct("qq240s")  # one rank's process id, its rank, and its action as text


class RankStatus:
    """A table with a slot for each rank of this machine. All ranks make one together."""

    def __init__(self, launch_info: LaunchInfo, gather: Callable[[str], list[str]]) -> None:
        """Each machine's first rank creates a file, which its ranks map. One that cannot keeps a table to itself."""
        self.launch_info = launch_info
        size = launch_info.local_size * SLOT.size
        self.memory = mmap.mmap(-1, size)

        created = ""
        if launch_info.local_rank == 0 and launch_info.local_size > 1:
            with suppress(OSError), tempfile.NamedTemporaryFile(prefix="motley-", delete=False) as file:
                file.write(bytes(size))
                created = file.name
        path = gather(created)[launch_info.first_on_machine]
        with suppress(OSError, ValueError), open(path, "r+b") as shared:
            self.memory = mmap.mmap(shared.fileno(), size)
        self.write("starting")

        gather("")  # a barrier: once all have mapped the file, it needs no name
        if created:
            Path(created).unlink()

    def write(self, action: str) -> None:
        slot = self.launch_info.local_rank % self.launch_info.local_size
        SLOT.pack_into(self.memory, slot * SLOT.size, os.getpid(), self.launch_info.rank, action.encode())

    def actions(self) -> dict[int, str]:
        """What each of this machine's ranks last began."""
        return {rank: action.rstrip(b"\0").decode(errors="replace") for _, rank, action in self._filled_slots()}

    def dead(self) -> list[int]:
        """This machine's ranks whose processes are gone."""
        return [rank for pid, rank, _ in self._filled_slots() if not _is_running(pid)]

    def _filled_slots(self) -> Iterator[tuple[int, int, bytes]]:
        return ((pid, rank, action) for pid, rank, action in SLOT.iter_unpack(self.memory[:]) if pid)


def _is_running(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True

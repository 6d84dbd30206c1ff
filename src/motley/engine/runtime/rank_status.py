"""What each rank of a machine is doing, in memory that they share: a rank that hangs cannot be asked."""

import mmap
import os
import struct
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from motley.engine.runtime.launch_info import LaunchInfo

LINE = struct.Struct("qq240s")  # the process, its rank and its action


class RankStatus:
    def __init__(self, launch_info: LaunchInfo, gather: Callable[[str], list[str]]) -> None:
        """All ranks make one together. A rank that cannot reach its machine's keeps its own."""
        self.launch_info, size, name = launch_info, launch_info.local_size * LINE.size, ""
        self.memory = mmap.mmap(-1, size)
        if launch_info.local_rank == 0 and launch_info.local_size > 1:
            with suppress(OSError), tempfile.NamedTemporaryFile(prefix="motley-", delete=False) as file:
                file.write(bytes(size))
                name = file.name
        with (
            suppress(OSError, ValueError),
            open(gather(name)[launch_info.rank - launch_info.local_rank], "r+b") as shared,
        ):
            self.memory = mmap.mmap(shared.fileno(), size)
        self.write("starting")
        gather("")
        if name:
            Path(name).unlink()

    def write(self, action: str) -> None:
        place = self.launch_info.local_rank % self.launch_info.local_size * LINE.size
        LINE.pack_into(self.memory, place, os.getpid(), self.launch_info.rank, action.encode())

    def _lines(self) -> Iterator[tuple[int, int, bytes]]:
        return (line for line in LINE.iter_unpack(self.memory[:]) if line[0])

    def actions(self) -> dict[int, str]:
        return {rank: action.rstrip(b"\0").decode(errors="replace") for _, rank, action in self._lines()}

    def dead(self) -> list[int]:
        return [rank for process, rank, _ in self._lines() if not _exists(process)]


def _exists(process: int) -> bool:
    try:
        os.getpgid(process)
    except ProcessLookupError:
        return False
    return True

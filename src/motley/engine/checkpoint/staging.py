"""Host memory that holds a copy of a rank's state while that is being written."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

BLOCK = 2**30  # bytes. torch rounds pinned memory up to a power of two, so tensors share blocks of such sizes
ALIGNMENT = 64
CGROUPS = Path("/sys/fs/cgroup")


def host_has_room(wanted: int) -> bool:
    """Whether so many bytes take at most half of the memory that is free, within any limit of a container or job."""
    limits = [int(text) for text in _cgroup_limits() if text.isdigit()]
    return 2 * wanted <= min([psutil.virtual_memory().available, *limits])


def _cgroup_limits() -> Iterator[str]:
    """Those of this process's control groups and of the groups above them, in both versions of that interface."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for folder in (group, *group.parents):
                files = CGROUPS / folder / "memory.max", CGROUPS / "memory" / folder / "memory.limit_in_bytes"
                yield from (file.read_text().strip() for file in files if file.exists())


class Staging:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        pinned = any(tensor.is_cuda for tensor in tensors)
        self.rooms = _in_pinned_blocks(tensors) if pinned else [torch.empty_like(tensor) for tensor in tensors]

    def copy(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Of tensors like those that it was made for, or the first few of them."""
        copies = [room.copy_(tensor, non_blocking=True) for tensor, room in zip(tensors, self.rooms, strict=False)]
        if any(tensor.is_cuda for tensor in tensors):
            torch.cuda.current_stream().synchronize()
        return copies


def _in_pinned_blocks(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The largest first, each in the first block that has room."""
    sizes = [-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in tensors]
    free: list[Tensor] = []
    rooms, left = dict[int, Tensor](), sum(sizes)
    for at in sorted(range(len(sizes)), key=lambda at: -sizes[at]):
        size, like = sizes[at], tensors[at]
        block = next((number for number, rest in enumerate(free) if len(rest) >= size), len(free))
        if block == len(free):
            length = 1 << (max(size, min(left, BLOCK)) - 1).bit_length()
            free.append(torch.empty(length, dtype=torch.uint8, pin_memory=True))
        rooms[at] = free[block][: like.nbytes].view(like.dtype).view(like.shape)
        free[block], left = free[block][size:], left - size
    return [rooms[at] for at in range(len(sizes))]

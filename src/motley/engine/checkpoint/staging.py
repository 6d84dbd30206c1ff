"""Host memory that holds a copy of a rank's state while that is being written."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

BLOCK_BYTES = 2**30  # torch rounds pinned memory up to a power of two, so tensors share blocks of such sizes
ALIGNMENT = 64
CGROUPS = Path("/sys/fs/cgroup")


def host_has_room(wanted: int) -> bool:
    """Whether so many bytes take at most half of the memory that is free, within any limit of a container or job."""
    limits = [int(text) for text in _cgroup_limits() if text.isdigit()]  # "max" stands for no limit
    return 2 * wanted <= min([psutil.virtual_memory().available, *limits])


def _cgroup_limits() -> Iterator[str]:
    """The memory limits of this process's control groups, and of the groups above them."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, _, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                version_2 = CGROUPS / folder / "memory.max"
                version_1 = CGROUPS / "memory" / folder / "memory.limit_in_bytes"
                for file in (version_2, version_1):
                    if file.exists():
                        yield file.read_text().strip()


class StagingBuffers:
    """A buffer on the host for each tensor of a checkpoint, pinned for a GPU. Every save uses the same ones."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        if any(tensor.is_cuda for tensor in tensors):
            self.buffers = _pinned_buffers(tensors)
        else:
            self.buffers = [torch.empty_like(tensor) for tensor in tensors]

    def copy(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copies the tensors that the buffers were made for, or the first few of them. Returns the filled buffers."""
        buffers = self.buffers[: len(tensors)]
        for buffer, tensor in zip(buffers, tensors, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        if any(tensor.is_cuda for tensor in tensors):
            torch.cuda.current_stream().synchronize()
        return buffers


def _pinned_buffers(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A pinned buffer like each tensor. They are packed largest first, each into the first block that has room."""
    sizes = [-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in tensors]
    unplaced_bytes = sum(sizes)
    free: list[Tensor] = []  # the unused rest of each block
    buffers: dict[int, Tensor] = {}
    for position in sorted(range(len(tensors)), key=lambda position: -sizes[position]):
        tensor = tensors[position]
        size = sizes[position]
        block = next((number for number, rest in enumerate(free) if len(rest) >= size), None)
        if block is None:
            block = len(free)
            block_bytes = _next_power_of_two(max(size, min(unplaced_bytes, BLOCK_BYTES)))
            free.append(torch.empty(block_bytes, dtype=torch.uint8, pin_memory=True))
        buffers[position] = free[block][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        free[block] = free[block][size:]
        unplaced_bytes -= size
    return [buffers[position] for position in range(len(tensors))]


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()

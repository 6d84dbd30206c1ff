"""This process among the job's ranks: its device, its precision and its connection to the others."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from motley.errors import MotleyError, counted
from motley.parallel.groups import Connector, Group
from motley.recipe import Train

TIMEOUT = timedelta(minutes=30)
Value = TypeVar("Value")


@dataclass(frozen=True)
class Seating:
    """What a launcher tells a process."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    store: str = "env://"

    @staticmethod
    def from_torchrun() -> "Seating | None":
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            return None
        numbers = (
            os.environ["RANK"],
            os.environ["WORLD_SIZE"],
            os.getenv("LOCAL_RANK", 0),
            os.getenv("LOCAL_WORLD_SIZE", 1),
        )
        rank, size, local_rank, local_size = map(int, numbers)
        return Seating(rank, size, local_rank, local_size)


@dataclass(frozen=True)
class World:
    everyone: Group
    device: torch.device
    dtype: torch.dtype
    compiled: bool
    cores: int  # this rank's share of the machine's

    @property
    def rank(self) -> int:
        return self.everyone.index

    def connector(self) -> Connector:
        return Connector(self.rank, self.device, TIMEOUT)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value. It waits for all ranks and for the device, so it has no place in an ordinary step."""
        values = [value] * self.everyone.size
        if self.everyone.size > 1:
            dist.all_gather_object(values, value)
        return values


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def device_type(settings: Train, local_size: int) -> str:
    """`cpu` or `cuda`, if this machine can do what the settings ask."""
    gpus = torch.cuda.device_count() if settings.device != "cpu" else 0
    if settings.device == "cuda" and not gpus:
        raise MotleyError("train.device: cuda is asked for, but torch sees no GPU; set it to auto or cpu")
    if 0 < gpus < local_size and not settings.share_gpus:
        raise MotleyError(
            f"train.device: {local_size} ranks on this machine, but it has {counted(gpus, 'GPU')}. Start fewer ranks, "
            "or try the layout with train.device=cpu or train.share_gpus=true"
        )
    return "cuda" if gpus else "cpu"


@contextmanager
def join(settings: Train, seating: Seating) -> Iterator[World]:
    device = torch.device("cpu")
    if device_type(settings, seating.local_size) == "cuda":
        device = _take_gpu(seating)
    fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if settings.precision == "bf16" and device.type == "cuda" and not fast:
        raise MotleyError(f"train.precision: {torch.cuda.get_device_name()} has no bf16; set it to auto or fp32")
    bf16 = settings.precision == "bf16" or (settings.precision == "auto" and fast)
    if settings.compile and not (fast and bf16):
        raise MotleyError("train.compile: works only in bf16 on a GPU; leave it out")
    compiled = fast and bf16 and settings.compile is not False

    if seating.size > 1:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, seating.store, TIMEOUT, seating.size, seating.rank)
    everyone = Group(tuple(range(seating.size)), seating.rank, dist.group.WORLD if seating.size > 1 else None)
    everyone.sum_([torch.zeros(1, device=device)])
    yield World(everyone, device, torch.bfloat16 if bf16 else torch.float32, compiled, cores() // seating.local_size)
    if seating.size > 1:  # not after an error, when the others may never arrive
        dist.destroy_process_group()


def _take_gpu(seating: Seating) -> torch.device:
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # no two packs have one size
    if seating.local_size > torch.cuda.device_count():
        # NCCL lets ranks share a card if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{seating.rank}", NCCL_IB_DISABLE="1")
    device = torch.device("cuda", seating.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans again for every new shape
    torch.backends.cudnn.allow_tf32 = False  # fp32 is to mean fp32
    return device

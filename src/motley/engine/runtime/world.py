"""This process among the job's ranks: its device, its precision and its connection to the others."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from motley.engine.runtime.launch_info import LaunchInfo, open_store
from motley.engine.runtime.rank_status import RankStatus
from motley.engine.runtime.stopwatch import Stopwatch
from motley.engine.runtime.watchdog import Watchdog
from motley.errors import MotleyError, counted
from motley.hardware.allocator import prefer_expandable_segments
from motley.kernels.fp8 import FIRST_CAPABILITY
from motley.kernels.triton_operator import nvidia_capability
from motley.lifetime import cores
from motley.parallel.groups import CPU_BACKEND, Group, GroupFactory
from motley.recipe import Train
from motley.schedule.actions import Action
from motley.schedule.timeline import DATA, REPLICAS

__all__ = ["LaunchInfo", "World", "device_type", "join"]

TIMEOUT = timedelta(minutes=30)  # of start-up, and for the libraries on top of `train.timeout`
STATUS_WORDS = {DATA: "waiting for data", REPLICAS: "agreeing on the update"}  # in place of a timeline's short labels
Value = TypeVar("Value")


@dataclass(frozen=True)
class World:
    """torch.distributed's world, which is all ranks of the job, as one of them sees it; and what that rank runs on."""

    everyone: Group
    groups: GroupFactory
    device: torch.device
    dtype: torch.dtype  # that the model computes in
    compiled: bool
    cores: int  # this rank's share of the machine's
    machines: tuple[int, ...]  # each rank's machine, known by the first rank on it
    store: dist.Store
    watchdog: Watchdog
    stopwatch: Stopwatch

    @property
    def rank(self) -> int:
        return self.everyone.index

    def note(self, what: Action | str) -> None:
        """Tells the watchdog and the timeline that this rank begins an action, or something else that they show."""
        self.watchdog.note(STATUS_WORDS.get(what, what) if isinstance(what, str) else what)
        self.stopwatch.begin(what)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value. It waits for all ranks and for the device, so it has no place in an ordinary step."""
        return self.everyone.gather(value)

    def gather_on_first(self, value: Value) -> list[Value]:
        """Every rank's value on the first rank, and an empty list on the others."""
        values = [value] * self.everyone.size if self.rank == 0 else []
        if self.everyone.size > 1:
            dist.gather_object(value, values or None)
        return values

    def on_first(self, work: Callable[[], Value]) -> Value:
        """The first rank does the work. All get its result, or its `MotleyError`."""
        result = None
        problem = None
        if self.rank == 0:
            try:
                result = work()
            except MotleyError as error:
                problem = error
        if problem := self.gather(problem)[0]:  # and none goes on before all have come
            raise problem
        shared = [result]
        if self.everyone.size > 1:
            dist.broadcast_object_list(shared)
        return cast(Value, shared[0])


def device_type(settings: Train, local_size: int) -> str:
    """`cpu` or `cuda`, if this machine can do what the settings ask with so many ranks."""
    gpus = torch.cuda.device_count() if settings.device != "cpu" else 0
    if settings.device == "cuda" and not gpus:
        raise MotleyError("train.device: cuda is asked for, but torch sees no GPU; set it to auto or cpu")
    if 0 < gpus < local_size and not settings.share_gpus:
        raise MotleyError(
            f"train.device: {local_size} ranks on this machine, but it has {counted(gpus, 'GPU')}. Start fewer ranks, "
            "or try the layout with train.device=cpu or train.share_gpus=true"
        )
    if gpus and not _has_c_compiler():
        raise MotleyError(
            "train.device: a GPU run needs a C compiler, with which Triton builds its kernels' launchers, but there is "
            "none. Install gcc and Python's headers (build-essential and python3-dev on Debian), or set CC"
        )
    return "cuda" if gpus else "cpu"


def _has_c_compiler() -> bool:
    """Whether there is a C compiler where Triton looks for one."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    return any(map(shutil.which, names))


@contextmanager
def join(settings: Train, launch_info: LaunchInfo) -> Iterator[World]:
    """Takes this rank's device and connects it to the others, under a watchdog. All ranks enter."""
    on_gpu = device_type(settings, launch_info.local_size) == "cuda"
    device = _take_gpu(launch_info) if on_gpu else torch.device("cpu")
    dtype = _compute_dtype(settings, device)
    can_compile = on_gpu and dtype == torch.bfloat16
    if settings.compile and not can_compile:
        raise MotleyError("train.compile: works only in bf16 on a GPU; leave it out")

    timeout = TIMEOUT + timedelta(seconds=settings.timeout)
    store = open_store(launch_info, timeout)
    everyone = _connect(launch_info, store, device, timeout)
    machines = tuple(everyone.gather(launch_info.first_on_machine))
    status = RankStatus(launch_info, gather=everyone.gather)
    watchdog = Watchdog(launch_info, store, status, settings.timeout)
    groups = GroupFactory(everyone, device, timeout)
    try:
        yield World(
            everyone=everyone,
            groups=groups,
            device=device,
            dtype=dtype,
            compiled=can_compile and settings.compile is not False,
            cores=cores() // launch_info.local_size,
            machines=machines,
            store=store,
            watchdog=watchdog,
            stopwatch=Stopwatch(device),
        )
    except Exception as error:
        blamed = watchdog.blame(error)
        if blamed is error:
            raise
        raise blamed from error
    finally:
        watchdog.stop()
    if launch_info.size > 1:  # not after an error, when the others may never arrive
        everyone.gather(None)  # a barrier: a rank that left earlier would be taken for dead
        groups.disconnect()


def _compute_dtype(settings: Train, device: torch.device) -> torch.dtype:
    """The dtype for `train.precision`, if the device has it. Under fp8, all but the matmuls is in bf16."""
    on_gpu = device.type == "cuda"
    gpu_has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    if settings.precision == "bf16" and on_gpu and not gpu_has_bf16:
        raise MotleyError(f"train.precision: {torch.cuda.get_device_name()} has no bf16; set it to auto or fp32")
    if settings.precision == "fp8" and not (gpu_has_bf16 and nvidia_capability() >= FIRST_CAPABILITY):
        name = torch.cuda.get_device_name() if on_gpu else "a CPU"
        raise MotleyError(f"train.precision: {name} has no fp8 matmuls; set it to auto")
    if settings.precision == "auto":
        return torch.bfloat16 if gpu_has_bf16 else torch.float32
    return torch.float32 if settings.precision == "fp32" else torch.bfloat16


def _connect(launch_info: LaunchInfo, store: dist.Store, device: torch.device, timeout: timedelta) -> Group:
    """Sets up the default process group, unless this rank is alone. Returns the group of all ranks."""
    handle = None
    if launch_info.size > 1:
        dist.init_process_group(
            backend="nccl" if device.type == "cuda" else CPU_BACKEND,
            timeout=timeout,
            world_size=launch_info.size,
            rank=launch_info.rank,
            store=dist.PrefixStore("groups", store),
        )
        handle = dist.group.WORLD
    everyone = Group(tuple(range(launch_info.size)), launch_info.rank, handle)
    everyone.sum_([torch.zeros(1, device=device)])  # NCCL connects at its first collective
    return everyone


def _take_gpu(launch_info: LaunchInfo) -> torch.device:
    prefer_expandable_segments()
    # A collective then gets its multiprocessors ahead of the kernels that it is to run beside.
    os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")
    if launch_info.local_size > torch.cuda.device_count():
        # NCCL lets ranks share a card if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{launch_info.rank}", NCCL_IB_DISABLE="1")
    device = torch.device("cuda", launch_info.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans again for every new shape
    torch.backends.cudnn.allow_tf32 = False  # fp32 is to mean fp32
    return device

"""What a launcher tells a process, and the key-value store through which the processes find each other."""

import os
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from motley.errors import RankFailed


@dataclass(frozen=True)
class LaunchInfo:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    store: str = "env://"
    abort: Callable[[Exception], None] | None = None  # has Motley's own launcher end the job, from any thread

    @staticmethod
    def from_torchrun() -> "LaunchInfo | None":
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            return None
        local = int(os.getenv("LOCAL_RANK", 0)), int(os.getenv("LOCAL_WORLD_SIZE", 1))
        return LaunchInfo(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), *local)


def open_store(launch_info: LaunchInfo, timeout: timedelta) -> dist.Store:
    """An empty one, although torchrun keeps its store across restarts."""
    if launch_info.size == 1:
        return dist.HashStore()
    store, _, _ = next(dist.rendezvous(launch_info.store, launch_info.rank, launch_info.size, timeout=timeout))
    store.set_timeout(timeout)
    return store if launch_info.abort else dist.PrefixStore(_attempt(store, launch_info, timeout), store)


def _attempt(store: dist.Store, launch_info: LaunchInfo, timeout: timedelta) -> str:
    """A name that all ranks of this attempt agree on. Machines can differ in torchrun's own count of restarts."""
    key = f"motley/attempt/{launch_info.size}"
    if launch_info.rank == 0:
        store.set(key, name := uuid.uuid4().hex)
        store.wait([f"{name}/here/{rank}" for rank in range(1, launch_info.size)])
        store.set(f"{name}/go", "")
        return name
    name, fresh, deadline = "", False, time.monotonic() + timeout.total_seconds()
    while not (fresh and store.check([f"{name}/go"])):
        if time.monotonic() > deadline:
            raise RankFailed(f"rank {launch_info.rank} has waited in vain for the others to start")
        if (latest := store.get(key).decode()) != name:  # an earlier attempt's has this rank already, or never goes
            name, fresh = latest, store.add(f"{latest}/here/{launch_info.rank}", 1) == 1
        time.sleep(0.1)
    return name


def for_a_thread(store: dist.Store) -> dist.Store:
    """A connection of its own, which the main thread's waits do not block."""
    return store.clone()  # type: ignore[attr-defined]

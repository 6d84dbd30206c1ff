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
    """A process's place in its job. The defaults are those of a process on its own."""

    rank: int = 0
    size: int = 1  # the world size
    local_rank: int = 0
    local_size: int = 1  # how many ranks this machine has
    store: str = "env://"  # the rendezvous URL
    abort: Callable[[Exception], None] | None = None  # under Motley's own launcher: ends the job, from any thread

    @property
    def first_on_machine(self) -> int:
        """The lowest rank of this machine."""
        return self.rank - self.local_rank

    @staticmethod
    def from_torchrun() -> "LaunchInfo | None":
        """From the variables that torchrun and launchers like it set, or None if this process has none."""
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            return None
        return LaunchInfo(
            rank=int(os.environ["RANK"]),
            size=int(os.environ["WORLD_SIZE"]),
            local_rank=int(os.getenv("LOCAL_RANK", 0)),
            local_size=int(os.getenv("LOCAL_WORLD_SIZE", 1)),
        )


def open_store(launch_info: LaunchInfo, timeout: timedelta) -> dist.Store:
    """The job's key-value store, without any keys of an earlier attempt."""
    if launch_info.size == 1:
        return dist.HashStore()
    store, _, _ = next(dist.rendezvous(launch_info.store, launch_info.rank, launch_info.size, timeout=timeout))
    store.set_timeout(timeout)
    if launch_info.abort:  # Motley's own launcher makes a new store for each job
        return store

    # torchrun keeps its store across restarts, so each attempt's keys get a prefix. torchrun's own count of restarts
    # cannot serve as that, since machines can differ in it.
    key = f"motley/attempt/{launch_info.size}"
    if launch_info.rank == 0:
        attempt = _announce_attempt(store, key, launch_info.size)
    else:
        attempt = _join_attempt(store, key, launch_info.rank, timeout)
    return dist.PrefixStore(attempt, store)


def _announce_attempt(store: dist.Store, key: str, size: int) -> str:
    """The first rank posts a new name under `key`, and lets all go on once the others have answered to it."""
    attempt = uuid.uuid4().hex
    store.set(key, attempt)
    store.wait([f"{attempt}/here/{rank}" for rank in range(1, size)])
    store.set(f"{attempt}/go", "")
    return attempt


def _join_attempt(store: dist.Store, key: str, rank: int, timeout: timedelta) -> str:
    """Any other rank answers to each name that it sees under `key`, until one of them is this attempt's.

    The first may be an earlier attempt's. That one has an answer from this rank already, or never says "go".
    """
    deadline = time.monotonic() + timeout.total_seconds()
    attempt = ""
    is_first_answer = False
    while not (is_first_answer and store.check([f"{attempt}/go"])):
        if time.monotonic() > deadline:
            raise RankFailed(f"rank {rank} has waited in vain for the others to start")
        latest = store.get(key).decode()
        if latest != attempt:
            attempt = latest
            is_first_answer = store.add(f"{attempt}/here/{rank}", 1) == 1
        time.sleep(0.1)
    return attempt


def for_a_thread(store: dist.Store) -> dist.Store:
    """Another connection to the store, which the main thread's waits do not block."""
    return store.clone()

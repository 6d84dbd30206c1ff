"""Locks between processes, also on shared file systems that have no `flock`."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
LEASE_SECONDS = 60.0


@contextmanager
def locked(file: Path, timeout: float) -> Iterator[None]:
    """Holds a lock. Raises `filelock.Timeout` if a living process has it for longer than `timeout` seconds.

    Without `flock`, nothing frees the lock of a process that died on another host. So there the lock is a lease, which
    its holder keeps renewing, and which others take over once that has stopped.
    """
    with ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(file, timeout, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in NO_FLOCK:
                raise
            lease = filelock.SoftFileLease(f"{file}.lease", lease_duration=LEASE_SECONDS)
            held.enter_context(lease.acquire(timeout + 1.5 * LEASE_SECONDS))
        yield

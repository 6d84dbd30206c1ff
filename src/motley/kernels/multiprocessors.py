"""How many programs a persistent kernel launches.

Alone on the card, it has one on each multiprocessor, and each takes an equal share of the tiles. A collective holds
some multiprocessors while it runs. The programs that found none would start only when others end, and double the time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

COLLECTIVE_MULTIPROCESSORS = 16  # that are left to NCCL
WAVES = 1

_BESIDE_COLLECTIVES = ContextVar("beside_collectives", default=False)


@contextmanager
def beside_collectives() -> Iterator[None]:
    """The kernels launched inside may share the card with a collective."""
    token = _BESIDE_COLLECTIVES.set(True)
    try:
        yield
    finally:
        _BESIDE_COLLECTIVES.reset(token)


def persistent_programs(device: torch.device) -> int:
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    if _BESIDE_COLLECTIVES.get():
        return (multiprocessors - COLLECTIVE_MULTIPROCESSORS) * WAVES
    return multiprocessors

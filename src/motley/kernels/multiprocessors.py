"""How many programs a persistent kernel launches.

Alone on the card, it has one on each multiprocessor, and each takes an equal share of the tiles. A collective holds
some multiprocessors while it runs, and the programs that found none would start late. Leaving those free costs far less
than their share, since the card is at its power limit.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

COLLECTIVE_MULTIPROCESSORS = 16  # that are left to NCCL

_BESIDE_COLLECTIVES = ContextVar("beside_collectives", default=False)


@contextmanager
def beside_collectives(is_running: bool = True) -> Iterator[None]:
    """The kernels launched inside leave room for a collective, if one `is_running`."""
    token = _BESIDE_COLLECTIVES.set(is_running)
    try:
        yield
    finally:
        _BESIDE_COLLECTIVES.reset(token)


def persistent_programs(device: torch.device) -> int:
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    if _BESIDE_COLLECTIVES.get():
        return multiprocessors - COLLECTIVE_MULTIPROCESSORS
    return multiprocessors
